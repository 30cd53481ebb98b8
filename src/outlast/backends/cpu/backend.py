"""The native `Backend`."""

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np

from outlast import _native
from outlast.backends.batch import MAX_HEAD_DIM, Batch, CacheGroup, IndexSpec, Indices, StateSpec
from outlast.backends.cpu.absorbed import AbsorbingReader
from outlast.backends.cpu.experts import RecordedExperts
from outlast.backends.cpu.ops import EagerOps, GroupCache, LayerStates, LoadedModel, Recorder, Rows, head_units
from outlast.backends.cpu.pages import BlockPages
from outlast.backends.cpu.weight_file import FULL_BITS, WeightLayout
from outlast.backends.protocol import (
    RECORD_BYTES,
    CacheMemory,
    Experts,
    Ops,
    Sampled,
    SamplingFailure,
    SamplingRow,
    Traits,
)
from outlast.backends.weights import LoraWeights, Weight, WeightReader
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import Score
from outlast.common.sizes import round_up

assert (_native.CACHE_BLOCK_TOKENS, _native.MAX_HEAD_DIM) == (BLOCK_TOKENS, MAX_HEAD_DIM)

_WEIGHT_BITS = {None: FULL_BITS, "int8": 8, "int4": 8}  # for float weights. With int4, most arrive quantized
_FAILURES = {
    _native.NON_FINITE_LOGITS: SamplingFailure.NON_FINITE_LOGITS,
    _native.NO_TOKEN_ALLOWED: SamplingFailure.NO_TOKEN_ALLOWED,
}


def _state_floats(spec: StateSpec) -> tuple[int, int]:
    """The sizes of one layer's convolution state and of its matrices, in floats."""
    strip = _native.STATE_STRIP
    inputs = round_up((spec.taps - 1) * spec.channels, strip)
    return inputs, spec.value_heads * spec.key_dim * round_up(spec.value_dim, strip)


def _index_units(spec: IndexSpec | None) -> int:
    """The 32-bit units that one layer's pooled keys take in a block. Their scales are padded to a cache line."""
    if not spec:
        return 0
    return BLOCK_TOKENS // spec.group_tokens * round_up(spec.dim, _native.CACHE_DIM_MULTIPLE) // 2 + BLOCK_TOKENS


def best_instruction_set() -> str:
    return next(name for name, runs in _native.instruction_sets().items() if runs)


class CpuBackend:
    _loaded: LoadedModel
    _block_pages: BlockPages

    def __init__(
        self,
        *,
        instruction_set: str | None,
        threads: int,
        quantization: str | None,
        progress: ProgressPage,
        weights_fd: int,
        cache_fd: int,
        cache_bits: int = 16,
    ) -> None:
        name = instruction_set or best_instruction_set()
        try:
            self._device = _native.Device(name, threads, progress.counter)
        except ValueError as error:
            raise InvalidInputError(str(error), "instruction_set") from None
        self.traits = Traits(defers_last_mlp=True)
        self._bits, self._cache_bits = _WEIGHT_BITS[quantization], cache_bits
        self._weights_fd, self._cache_fd, self._cache_bytes = weights_fd, cache_fd, 0
        precision = quantization or f"{FULL_BITS} bits with a scale"
        cache = "" if cache_bits == 16 else f", KV cache in int{cache_bits}"
        self.description = f"{name} kernels, float weights stored in {precision}{cache}, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int:
        return self._layout(weights, reader).size

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        self._loaded = LoadedModel(self._device, self._layout(weights, reader).open(self._weights_fd))

    def _layout(self, weights: Sequence[Weight], reader: WeightReader) -> WeightLayout:
        absorbing = AbsorbingReader(weights, reader)
        return WeightLayout(self._device, absorbing.weights, absorbing, self._bits)

    def load_adapter(self, slot: int, terms: Sequence[LoraWeights]) -> None:
        self._loaded.load_adapter(slot, terms)

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        return 4 * max(self._kv_units(group) + group.layers * _index_units(group.spec.index) for group in groups)

    def _kv_units(self, group: CacheGroup) -> int:
        halves = group.spec.head_dim, group.spec.rotated_dim or group.spec.head_dim
        return group.layers * group.spec.kv_heads * sum(head_units(dim, self._cache_bits) for dim in halves)

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> CacheMemory:
        memory = self._map_pool(blocks, self.cache_block_bytes(groups))
        self._block_pages = BlockPages(memory.blocks)
        for group in groups:
            used, rest = np.hsplit(memory.blocks.view(np.int32), [self._kv_units(group)])
            units = used.reshape(blocks, group.layers, group.spec.kv_heads, 1 if group.spec.rotated_dim else 2, -1)
            self._loaded.caches.append(GroupCache(group.spec, units))
            pooled = rest[:, : group.layers * _index_units(group.spec.index)]
            self._loaded.pooled_keys.append(np.hsplit(pooled, group.layers))
        return memory

    def place_blocks(self, blocks: list[int]) -> None:
        """Allocates the pages of KV blocks that something other than a step is about to fill."""
        self._block_pages.place(np.array(blocks, np.int32))

    def state_bytes(self, spec: StateSpec) -> int:
        return 4 * sum(_state_floats(spec))

    def allocate_states(self, specs: Sequence[StateSpec], counts: Sequence[int], slots: int) -> CacheMemory:
        each = [spec for spec, count in zip(specs, counts, strict=True) for _ in range(count)]
        memory = self._map_pool(slots, sum(map(self.state_bytes, each)))
        parts = np.hsplit(memory.blocks.view(np.float32), np.cumsum(list(map(_state_floats, each))))
        self._loaded.states += map(LayerStates, each, parts[::2], parts[1::2])
        return memory

    def _map_pool(self, count: int, each_bytes: int) -> CacheMemory:
        """Maps the next part of the cache file. Each item is contiguous, and takes memory only once it is written."""
        start = self._cache_bytes
        records_at = round_up(start + count * each_bytes, mmap.PAGESIZE)
        self._cache_bytes = size = round_up(records_at + count * RECORD_BYTES, _native.HUGE_PAGE_BYTES)
        os.ftruncate(self._cache_fd, max(size, os.fstat(self._cache_fd).st_size))
        mapped = _native.map_file(self._cache_fd, size, writable=True)
        return CacheMemory(
            mapped[start : start + count * each_bytes].reshape(count, -1),
            mapped[records_at : records_at + count * RECORD_BYTES].reshape(count, -1),
        )

    def record(
        self, function: Callable[[Ops[Rows]], Rows], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recorder:
        recorder = Recorder(self._loaded, function, adapter_slots)
        if step:
            recorder.before_run.append(lambda rows: self._block_pages.place(step.slots[:, :rows] // BLOCK_TOKENS))
        return recorder

    def record_experts(self, layers: Sequence[Experts], max_rows: int) -> RecordedExperts:
        return RecordedExperts(self._loaded, layers, max_rows)

    def take_kernel_seconds(self) -> dict[str, float]:
        return self._device.take_kernel_seconds()

    def encoder_ops(self) -> EagerOps:
        return EagerOps(self._loaded, None, eager=True)

    def sample(self, logits: Rows, rows: list[SamplingRow], first: int = 0) -> list[Sampled]:
        sampled: list[Sampled] = []
        for index, (token_id, found) in enumerate(self._device.sample(logits.buffer, rows)):
            score = Score(*found) if found else None
            if score and (ids := list(rows[index].scored_token_ids)):  # logprobs differ as their logits do
                values = logits.buffer[index]
                score.top_ids, score.top_logprobs = ids, (values[ids] - values[token_id] + score.logprob).tolist()
            sampled.append(_FAILURES.get(token_id) or (token_id, score))
        return sampled
