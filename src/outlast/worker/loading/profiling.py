"""A subprocess that computes a model's memory use, and times a few of its layers with random weights.

It reads the arguments of `profile_models`, and writes a `ModelProfile` for each model, or why one is refused.
"""

import dataclasses
import mmap
import sys
import timeit
from typing import Any

import msgspec

from outlast.backends.protocol import Backend
from outlast.backends.weights import Matrix, WeightReader
from outlast.common.cache_geometry import blocks_for
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.footprint import Footprint
from outlast.common.ipc.messages import ModelProfile, Refusal
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.machine import memory_file
from outlast.common.sizes import ceil_div
from outlast.models.decoder import Decoder
from outlast.models.layers.blocks import Attention
from outlast.models.registry import describe
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.loading.loader import create_backend, set_aside, traced_sizes
from outlast.worker.loading.share import share_of
from outlast.worker.loading.sizing import ShortOfMemoryError, Sizes, working_bytes

_SAMPLE_BYTES = 512 << 20  # the layers to time: more than a CPU's caches hold
_GPU_SAMPLE_BYTES = 4 << 30  # enough that compute outweighs the launch overhead
_TIMED_S = 0.7
_USEFUL_TOKENS = 8192
_GPU_CONTEXT_BYTES = 512 << 20  # which each worker holds, and the backend has left out of its memory
_NO_DRAFT = "The draft model cannot be used."


def profile_models(config: WorkerConfig, *, is_timed: bool = True, extra_bytes: int = 0) -> list[ModelProfile]:
    """Returns the model's profile, followed by the draft model's if there is one."""
    try:
        drafts = [_profile(config.draft, 0, is_timed=False)] if config.draft else []
    except ShortOfMemoryError as error:
        raise ShortOfMemoryError(f"{_NO_DRAFT} {error.shortage}", error.advice, "draft_model") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{_NO_DRAFT} {error}", "draft_model") from None
    taken_bytes = sum(each.weight_bytes + each.cache_bytes for each in drafts) - extra_bytes
    return [_profile(config, taken_bytes, is_timed=is_timed), *drafts]


def _profile(config: WorkerConfig, taken_bytes: int, *, is_timed: bool) -> ModelProfile:
    """The rates are 0 if the model is not timed, as on transformers' code."""
    progress, (_, model) = ProgressPage(mmap.mmap(-1, mmap.PAGESIZE)), describe(config.model)
    backend = create_backend(config, progress, memory_file("weights"), memory_file("cache"))
    gpu_bytes, own = backend.traits.gpu_memory_bytes, set_aside(taken_bytes, config, backend)
    held, offloaded, decode_rate, prefill_rate = model, "", 0.0, 0.0
    if config.model.fallback:
        sizes = traced_sizes(model, own, backend)
    else:
        share = share_of(model, own, backend, progress)  # of a group, rank 0 has the most
        held, sizes, offloaded = share.model, share.sizes(own, backend), share.offload.describe(model, own)
        if is_timed and config.ranks == 1 and not offloaded:
            decode_rate, prefill_rate = _rates(backend, model, share.reader, own, sizes.weight_bytes)
    return ModelProfile(
        description=backend.description,
        parameters=sum(weight.size for weight in model.weights()),
        weight_bytes=sizes.weight_bytes,
        cache_tokens=sizes.cache_tokens,
        longest_request=min(sizes.geometry.tokens_held(sizes.blocks), config.max_model_len),
        decode_rate=decode_rate,
        prefill_rate=prefill_rate,
        offloaded=offloaded,
        footprint=_footprint(config, sizes, working_bytes(held, own, backend.traits) + taken_bytes, gpu_bytes),
    )


def _footprint(config: WorkerConfig, sizes: Sizes, other_bytes: int, gpu_bytes: int | None) -> Footprint:
    """`other_bytes` are a step's buffers and any draft model."""
    context_bytes = 0 if gpu_bytes is None else _GPU_CONTEXT_BYTES
    least_blocks = sizes.geometry.blocks_needed(min(config.max_model_len, _USEFUL_TOKENS))
    least_bytes = sizes.cache_bytes
    if config.cache_bytes is None and least_blocks < sizes.blocks:
        least_bytes = ceil_div(sizes.cache_bytes * least_blocks, sizes.blocks)
    return Footprint(
        device="cpu" if gpu_bytes is None else "cuda",
        device_bytes=config.memory_bytes if gpu_bytes is None else gpu_bytes + context_bytes,
        fixed_bytes=sizes.weight_bytes + other_bytes + context_bytes,
        kv_bytes=sizes.blocks * sizes.block_bytes,
        state_bytes=sizes.state_slots * sizes.slot_bytes,
        least_cache_bytes=least_bytes,
    )


def _rates(
    backend: Backend[Any], model: Decoder, reader: WeightReader, config: WorkerConfig, weight_bytes: int
) -> tuple[float, float]:
    """Estimates the tokens a second for one stream, and for prompts."""
    active_bytes = backend.weight_bytes(model.active_matrices(), reader)
    sample_bytes = _SAMPLE_BYTES if backend.traits.gpu_memory_bytes is None else _GPU_SAMPLE_BYTES
    sample = _first_layers(model, max(len(model.layers) * sample_bytes // weight_bytes, 1))
    backend.load_weights(sample.weights(), reader)
    prompt_tokens = min(config.max_step_tokens, config.max_model_len - 1)
    decode_s, prefill_s = _step_seconds(backend, sample, config, (1, prompt_tokens))
    share = backend.weight_bytes(sample.active_matrices(), reader) / active_bytes
    with_head = 1 + backend.weight_bytes([model.head], reader) / active_bytes
    return share / (decode_s * with_head), share * prompt_tokens / prefill_s


def _first_layers(model: Decoder, count: int) -> Decoder:
    table = Matrix.of({"table": 64}, model.embedding.inputs)
    with_attention = next(at for at, layer in enumerate(model.layers, 1) if isinstance(layer.attention, Attention))
    layers = tuple(dataclasses.replace(layer, input_block=None) for layer in model.layers[: max(count, with_attention)])
    return dataclasses.replace(
        model,
        layers=layers,
        embedding=table,
        head=table,
        layer_inputs=None,
        predictor=None,
        pooler=None,
        tower=None,
        tower_depth=1,
    )


def _step_seconds(backend: Backend[Any], model: Decoder, config: WorkerConfig, sizes: tuple[int, ...]) -> list[float]:
    """Measures the fastest step for each batch size in `sizes`."""
    groups, blocks = model.cache_layout.groups, blocks_for(max(sizes))
    if groups:  # an encoder has no cache
        backend.allocate_cache(groups, blocks * len(groups))
    if state := model.cache_layout.state:
        backend.allocate_states(state, model.cache_layout.state_layers, 1)
    runner = ModelRunner(
        backend, model, msgspec.structs.replace(config, max_sequences=1), ProgressPage(mmap.mmap(-1, 64))
    )
    tables = [range(at * blocks, (at + 1) * blocks) for at in range(len(groups))]

    def best_s(rows: int) -> float:
        params, times = SequenceParams(prompt_length=rows, max_length=rows + 1), list[float]()
        while len(times) < 2 or sum(times) < _TIMED_S:
            times.append(timeit.timeit(lambda: runner.prefill([0] * rows, params, tables), number=1))
        return min(times)

    return list(map(best_s, sizes))


if __name__ == "__main__":
    answer: list[ModelProfile] | Refusal
    asked, timed, extra = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[WorkerConfig, bool, int])
    try:
        answer = profile_models(asked, is_timed=timed, extra_bytes=extra)
    except InvalidInputError as error:
        answer = Refusal(str(error), error.shortage if isinstance(error, ShortOfMemoryError) else "")
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))
