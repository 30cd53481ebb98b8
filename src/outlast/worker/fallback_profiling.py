"""`profiling`'s counterpart for a model on transformers' code. It only sizes the model, and leaves the rates at 0."""

import mmap
import sys

import msgspec

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import ModelProfile
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.registry import describe
from outlast.worker.startup import create_backend, traced_sizes


def profile_model(config: WorkerConfig) -> ModelProfile:
    _, model = describe(config.model)
    backend = create_backend(config, ProgressPage(mmap.mmap(-1, mmap.PAGESIZE)), weights_fd=-1, cache_fd=-1)
    sizes = traced_sizes(model, config, backend)
    return ModelProfile(
        description=backend.description,
        parameters=sum(weight.size for weight in model.weights()),
        weight_bytes=sizes.weight_bytes,
        cache_bytes=sizes.cache_bytes,
        cache_tokens=sizes.cache_tokens,
        longest_request=min(sizes.geometry.tokens_held(sizes.blocks), config.max_model_len),
        decode_rate=0,
        prefill_rate=0,
    )


if __name__ == "__main__":
    try:
        answer: ModelProfile | str = profile_model(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=WorkerConfig))
    except InvalidInputError as refusal:
        answer = str(refusal)
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))
