"""Fits the KV cache into the memory that the weights and a step leave over."""

from outlast.backends.protocol import Traits
from outlast.common.cache_geometry import CacheGeometry
from outlast.common.errors import InvalidInputError
from outlast.common.logs import gib
from outlast.common.messages import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker.supplies import FEATURE_CACHE_BYTES

_INTERPRETER_BYTES = 96 << 20
_TOWER_BYTES = 256 << 20  # enough for a picture of about a million pixels
_GPU_TOWER_BYTES = 512 << 20
_GRAPH_BYTES = 384 << 20  # with cuBLAS's workspaces
_USUAL_RANK = 64
_AMPLE_CACHE_BYTES = 4 << 30  # a default cache grows past this only to hold one whole context


def _working_bytes(model: Decoder, config: WorkerConfig, traits: Traits) -> int:
    """An upper estimate of what the worker needs beside weights and cache."""
    widest = max(layer.mlp.up.outputs + layer.attention.qkv.outputs for layer in model.layers)
    step = 4 * config.max_step_tokens * 3 * widest
    if traits.own_memory_bytes is None:
        logits = 4 * (traits.logit_rows + 2 * config.threads) * model.head.outputs
        return _INTERPRETER_BYTES + step + logits + (FEATURE_CACHE_BYTES + _TOWER_BYTES if model.tower else 0)
    matrices = model.layer_matrices()
    logits = 12 * traits.logit_rows * model.head.outputs  # as they come, adjusted, and the keys that rank them
    adapters = 2 * config.max_adapters * _USUAL_RANK * sum(each.inputs + each.outputs for each in matrices)
    expanded = 2 * max(matrix.size for matrix in matrices)
    return _GRAPH_BYTES + step + logits + adapters + expanded + (_GPU_TOWER_BYTES if model.tower else 0)


def cache_blocks(
    model: Decoder,
    config: WorkerConfig,
    geometry: CacheGeometry,
    traits: Traits,
    *,
    weight_bytes: int,
    block_bytes: int,
) -> int:
    """For the probe, each group gets one more block than this."""
    on_gpu = traits.own_memory_bytes is not None
    if config.cache_blocks and not on_gpu:
        return config.cache_blocks
    available = config.memory_bytes if traits.own_memory_bytes is None else traits.own_memory_bytes
    fixed_bytes, least = weight_bytes + _working_bytes(model, config, traits), len(geometry.windows) * block_bytes
    spare = available - fixed_bytes - least
    if spare < 2 * least:
        raise InvalidInputError(
            f"The model needs {gib(fixed_bytes)} of {'GPU ' * on_gpu}memory before any KV cache, and {gib(available)} "
            f"is available: free some memory, {'raise gpu_memory_utilization, ' * on_gpu}or use quantization='int8' "
            "or 'int4', a 4-bit checkpoint or a smaller model.",
            "model",
        )
    if config.cache_blocks:  # another program may have taken a part of the card since the first worker
        return min(config.cache_blocks, spare // block_bytes)
    if config.cache_bytes is None:
        context = geometry.blocks_needed(config.max_model_len)
        if on_gpu:
            return min(spare // block_bytes, config.max_sequences * context)
        useful = min(max(_AMPLE_CACHE_BYTES // block_bytes, context), config.max_sequences * context)
        return min(useful, spare // 2 // block_bytes)
    if not least <= config.cache_bytes <= spare:
        raise InvalidInputError(
            f"kv_cache_memory_bytes is {config.cache_bytes:,}. It must be at least one block ({least:,}) "
            f"and at most the memory that the model leaves free ({spare:,}).",
            "kv_cache_memory_bytes",
        )
    return config.cache_bytes // block_bytes
