"""Fits the KV cache into the memory that the weights and a step leave over."""

from outlast.common.cache_geometry import CacheGeometry
from outlast.common.errors import InvalidInputError
from outlast.common.logs import gib
from outlast.common.messages import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker.runner import MAX_LOGIT_ROWS
from outlast.worker.supplies import FEATURE_CACHE_BYTES

_INTERPRETER_BYTES = 96 << 20
_TOWER_BYTES = 256 << 20  # enough for a picture of about a million pixels
_AMPLE_CACHE_BYTES = 4 << 30  # a default cache grows past this only to hold one whole context


def working_bytes(model: Decoder, config: WorkerConfig) -> int:
    """An upper estimate of what the worker needs beside weights and cache."""
    widest = max(layer.mlp.up.outputs + layer.attention.qkv.outputs for layer in model.layers)
    floats = config.max_step_tokens * 3 * widest + (MAX_LOGIT_ROWS + 2 * config.threads) * model.head.outputs
    return _INTERPRETER_BYTES + 4 * floats + (FEATURE_CACHE_BYTES + _TOWER_BYTES if model.tower else 0)


def cache_blocks(config: WorkerConfig, geometry: CacheGeometry, *, fixed_bytes: int, block_bytes: int) -> int:
    """`fixed_bytes` is all but the cache. For the probe, each group gets one more block than this."""
    least = len(geometry.windows) * block_bytes
    spare = config.memory_bytes - fixed_bytes - least
    if spare < 2 * least:
        raise InvalidInputError(
            f"The model needs {gib(fixed_bytes)} of memory before any KV cache, and {gib(config.memory_bytes)} "
            "is available: free some memory, or use quantization='int8', a 4-bit checkpoint or a smaller model.",
            "model",
        )
    if config.cache_bytes is None:
        context = geometry.blocks_needed(config.max_model_len)
        useful = min(max(_AMPLE_CACHE_BYTES // block_bytes, context), config.max_sequences * context)
        return min(useful, spare // 2 // block_bytes)
    if not least <= config.cache_bytes <= spare:
        raise InvalidInputError(
            f"kv_cache_memory_bytes is {config.cache_bytes:,}. It must be at least one block ({least:,}) "
            f"and at most the memory that the model leaves free ({spare:,}).",
            "kv_cache_memory_bytes",
        )
    return config.cache_bytes // block_bytes
