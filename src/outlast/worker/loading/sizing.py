"""Fits the KV cache, and any recurrent states, into the memory that the weights and a step leave over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from outlast.backends.protocol import Backend, Traits
from outlast.backends.weights import Weight, WeightReader
from outlast.common.cache_geometry import CacheGeometry
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.logs import gib
from outlast.models.decoder import Decoder
from outlast.models.streams import StreamDecoder
from outlast.worker.cache import states
from outlast.worker.execution.encoder_cache import FEATURE_CACHE_BYTES
from outlast.worker.execution.forward import step_rows

_INTERPRETER_BYTES = 96 << 20
_VISION_BYTES = 256 << 20  # enough for an image of about a million pixels
_GPU_VISION_BYTES = 512 << 20
_GRAPH_BYTES = 384 << 20  # with cuBLAS's workspaces
_SPARSE_BYTES = 512 << 20  # in PyTorch, for the scores, keys and values of the rows that attend at a time
_MASK_BYTES = 12  # in PyTorch, for each pair of an encoder's tokens
_POOLING_PREFIX_BYTES = 128 << 20  # texts share little but an instruction, and would otherwise fill the whole cache
_TYPICAL_LORA_RANK = 64
_SHORT_TOKENS, _LONG_TOKENS = 2048, 32768
_AMPLE_CACHE_BYTES = 4 << 30  # a default cache grows past this only to hold one whole context


class ShortOfMemoryError(InvalidInputError):
    """A refusal that more memory, or a smaller form of the model, would lift."""

    def __init__(self, shortage: str, advice: str, parameter: str = "model") -> None:
        super().__init__(f"{shortage}: {advice}", parameter)
        self.shortage, self.advice = shortage, advice


def working_bytes(model: Decoder, config: WorkerConfig, traits: Traits) -> int:
    """An upper bound on the memory that the worker needs besides the weights and the KV cache."""
    matrices = model.dense_matrices()
    widest = sum(sorted({matrix.outputs for matrix in matrices})[-2:])
    routed = max((each.top_k * (2 * each.up[0].outputs + each.up[0].inputs) for each in model.experts()), default=0)
    layer_inputs = 2 * model.layer_inputs.projection.outputs if model.layer_inputs else 0
    absorbed = (each.absorbed.heads * each.inputs for each in model.layer_matrices() if each.absorbed)
    latents = 3 * max(absorbed, default=0)  # each head's query and result, in the latent space
    streams = 6 * model.final_norm.weight.size if isinstance(model, StreamDecoder) else 0
    chosen = max((group.spec.index.top_k for group in model.cache_layout.groups if group.spec.index), default=0)
    rows = step_rows(model, config)
    step = 4 * rows * (3 * widest + routed + layer_inputs + latents + streams + chosen)
    step += _MASK_BYTES * config.max_model_len**2 if model.is_encoder and config.backend != "native" else 0
    sparse = _SPARSE_BYTES if chosen and config.backend != "native" else 0
    if traits.gpu_memory_bytes is None:
        logits = 4 * (traits.logit_rows + 2 * config.threads) * model.head.outputs
        return _INTERPRETER_BYTES + step + sparse + logits + (FEATURE_CACHE_BYTES + _VISION_BYTES if model.tower else 0)
    logits = 12 * traits.logit_rows * model.head.outputs  # raw logits, processed logits and sort keys
    adapters = 2 * config.max_adapters * _TYPICAL_LORA_RANK * sum(each.inputs + each.outputs for each in matrices)
    expanded = 2 * max(matrix.size for matrix in matrices)
    step = traits.step_bytes or step + logits + expanded
    return _GRAPH_BYTES + step + sparse + adapters + (_GPU_VISION_BYTES if model.tower else 0)


class Sizes(NamedTuple):
    weight_bytes: int
    geometry: CacheGeometry
    blocks: int  # excludes the probe's one block per cache group
    block_bytes: int
    state_slots: int
    slot_bytes: int
    max_idle_blocks: int | None = None  # in the prefix cache

    @property
    def cache_bytes(self) -> int:
        return self.blocks * self.block_bytes + self.state_slots * self.slot_bytes

    @property
    def cache_tokens(self) -> int:
        return self.blocks // max(len(self.geometry.windows), 1) * BLOCK_TOKENS


def _geometry(model: Decoder, config: WorkerConfig) -> CacheGeometry:
    return CacheGeometry(tuple(group.spec.window for group in model.cache_layout.groups), config.max_step_tokens)


def _slot_bytes(model: Decoder, backend: Backend[Any]) -> int:
    states_of = zip(model.cache_layout.state, model.cache_layout.state_layers, strict=True)
    return sum(backend.state_bytes(spec) * count for spec, count in states_of)


def gpu_shortfall(model: Decoder, config: WorkerConfig, backend: Backend[Any], reader: WeightReader) -> int:
    """0 if the GPU holds the model and a short request. Otherwise what it lacks for the model and a long one."""
    if (available := backend.traits.gpu_memory_bytes) is None or not model.experts() or model.is_encoder:
        return 0
    fixed_bytes = backend.weight_bytes(model.weights(), reader) + working_bytes(model, config, backend.traits)
    block_bytes, geometry = backend.cache_block_bytes(model.cache_layout.groups), _geometry(model, config)

    def lacking(tokens: int) -> int:
        blocks = geometry.blocks_needed(min(tokens, config.max_model_len)) + 3 * len(geometry.windows)
        cache_bytes, slot_bytes = config.cache_bytes or blocks * block_bytes, _slot_bytes(model, backend)
        shared = max(cache_bytes, states.MIN_SLOTS * slot_bytes) if slot_bytes else 0  # states take up to half
        return fixed_bytes + cache_bytes + shared + len(geometry.windows) * block_bytes - available

    return lacking(_LONG_TOKENS) if lacking(_SHORT_TOKENS) > 0 else 0


def sizes_of(
    model: Decoder, config: WorkerConfig, backend: Backend[Any], reader: WeightReader, weights: Sequence[Weight] = ()
) -> Sizes:
    """`weights` are those that the backend holds, if not all."""
    layout, traits, geometry = model.cache_layout, backend.traits, _geometry(model, config)
    weight_bytes = backend.weight_bytes(weights or model.weights(), reader)
    fixed_bytes = weight_bytes + working_bytes(model, config, traits)
    if model.is_encoder:
        _spare_bytes(config, traits, fixed_bytes, 0)
        return Sizes(weight_bytes, geometry, 0, 0, 0, 0)
    block_bytes = backend.cache_block_bytes(layout.groups)
    slot_bytes = _slot_bytes(model, backend)
    slots = _state_slots(config, traits, fixed_bytes, slot_bytes) if slot_bytes else 0
    blocks = _cache_blocks(config, geometry, traits, fixed_bytes + slots * slot_bytes, block_bytes)
    max_idle = _POOLING_PREFIX_BYTES // block_bytes if model.pooler and traits.gpu_memory_bytes is None else None
    return Sizes(weight_bytes, geometry, blocks, block_bytes, slots, slot_bytes, max_idle)


def _state_slots(config: WorkerConfig, traits: Traits, fixed_bytes: int, slot_bytes: int) -> int:
    if traits.gpu_memory_bytes is None:
        spare = config.memory_bytes - fixed_bytes - (config.cache_bytes or 0)
        room = min(spare // 3, max(config.cache_bytes or 0, _AMPLE_CACHE_BYTES // 2))
    else:
        room = (traits.gpu_memory_bytes - fixed_bytes - (config.cache_bytes or 0)) // 2
    fitting = min(room // slot_bytes, states.slots_for(config.max_sequences))
    return max(int(fitting * config.state_share), states.MIN_SLOTS)


def _spare_bytes(config: WorkerConfig, traits: Traits, fixed_bytes: int, least: int) -> int:
    """What is left for the KV cache beside the probe's `least` bytes. Refuses a model that does not fit."""
    on_gpu = traits.gpu_memory_bytes is not None
    available = config.memory_bytes if traits.gpu_memory_bytes is None else traits.gpu_memory_bytes
    spare = available - fixed_bytes - least
    if spare < 2 * least:
        advice = "raise gpu_memory_utilization, add GPUs with tensor_parallel_size, " * on_gpu
        raise ShortOfMemoryError(
            f"The model needs {gib(fixed_bytes)} of {'GPU ' * on_gpu}memory before any KV cache, and {gib(available)} "
            "is available",
            f"free some memory, {advice}or use quantization='int8' or 'int4', a 4-bit checkpoint or a smaller model.",
        )
    return spare


def _cache_blocks(
    config: WorkerConfig, geometry: CacheGeometry, traits: Traits, fixed_bytes: int, block_bytes: int
) -> int:
    on_gpu, least = traits.gpu_memory_bytes is not None, len(geometry.windows) * block_bytes
    if config.cache_blocks and not on_gpu:
        return config.cache_blocks
    spare = _spare_bytes(config, traits, fixed_bytes, least)
    if config.cache_blocks:  # another program may have taken GPU memory since the first worker started
        return min(config.cache_blocks, spare // block_bytes)
    if config.cache_bytes is None:
        context = geometry.blocks_needed(config.max_model_len)
        if config.model.pooler:  # a text's blocks are free once it is read, so room for the longest is enough
            return min(context + geometry.blocks_needed(config.max_step_tokens), spare // 2 // block_bytes)
        if on_gpu:
            return min(spare // block_bytes, config.max_sequences * context)
        useful = min(max(_AMPLE_CACHE_BYTES // block_bytes, context), config.max_sequences * context)
        return min(useful, spare // 2 // block_bytes)
    asked = f"kv_cache_memory_bytes is {config.cache_bytes:,}"
    if config.cache_bytes < least:
        raise InvalidInputError(f"{asked}. It must be at least one block ({least:,}).", "kv_cache_memory_bytes")
    if config.cache_bytes > spare:
        shortage = f"{asked}, and the memory that the model leaves free is {spare:,}"
        raise ShortOfMemoryError(shortage, "lower it, or leave it out.", "kv_cache_memory_bytes")
    return config.cache_bytes // block_bytes
