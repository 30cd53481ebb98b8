"""A subprocess that sizes a model without loading it. It turns a `WorkerConfig` into a `Footprint` or a refusal."""

import mmap
import sys

import msgspec

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.footprint import Footprint
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.machine import memory_file
from outlast.common.sizes import ceil_div
from outlast.models.registry import describe
from outlast.worker.loading import sizing
from outlast.worker.loading.loader import create_backend, set_aside, traced_sizes
from outlast.worker.loading.share import share_of

_USEFUL_TOKENS = 8192
_GPU_CONTEXT_BYTES = 512 << 20  # which each worker holds, and the backend has left out of its memory


def footprint_of(config: WorkerConfig) -> Footprint:
    draft, _, _ = _sizes(config.draft, 0) if config.draft else (None, 0, None)
    draft_bytes = draft.weight_bytes + draft.cache_bytes if draft else 0
    sizes, working_bytes, gpu_bytes = _sizes(config, draft_bytes)
    context_bytes = 0 if gpu_bytes is None else _GPU_CONTEXT_BYTES
    least_blocks = sizes.geometry.blocks_needed(min(config.max_model_len, _USEFUL_TOKENS))
    is_flexible = config.cache_bytes is None and least_blocks < sizes.blocks
    return Footprint(
        device="cpu" if gpu_bytes is None else "cuda",
        device_bytes=config.memory_bytes if gpu_bytes is None else gpu_bytes + context_bytes,
        fixed_bytes=sizes.weight_bytes + working_bytes + draft_bytes + context_bytes,
        kv_bytes=sizes.blocks * sizes.block_bytes,
        state_bytes=sizes.state_slots * sizes.slot_bytes,
        least_cache_bytes=ceil_div(sizes.cache_bytes * least_blocks, sizes.blocks)
        if is_flexible
        else sizes.cache_bytes,
    )


def _sizes(config: WorkerConfig, taken_bytes: int) -> tuple[sizing.Sizes, int, int | None]:
    """Also returns the memory of a step, and what the model may take of its GPU if it has one."""
    progress, (_, model) = ProgressPage(mmap.mmap(-1, mmap.PAGESIZE)), describe(config.model)
    backend = create_backend(config, progress, memory_file("weights"), memory_file("cache"))
    gpu_bytes, config = backend.traits.gpu_memory_bytes, set_aside(taken_bytes, config, backend)
    if config.model.fallback:
        sizes = traced_sizes(model, config, backend)
    else:
        share = share_of(model, config, backend, progress)
        if share.offload.layers or (config.ranks > 1 and gpu_bytes is None):
            spread = "experts on the CPU" if share.offload.layers else "tensor parallelism on a CPU"
            raise InvalidInputError(f"The model would run with {spread}, and then needs a server to itself.", "model")
        model, sizes = share.model, share.sizes(config, backend)  # of a group, rank 0 has the most
    return sizes, sizing.working_bytes(model, config, backend.traits), gpu_bytes


if __name__ == "__main__":
    answer: Footprint | str
    try:
        answer = footprint_of(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=WorkerConfig))
    except InvalidInputError as refusal:
        answer = str(refusal)
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))
