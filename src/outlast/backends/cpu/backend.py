"""The native `Backend`."""

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np

from outlast import _native
from outlast.backends.batch import CacheGroup
from outlast.backends.cpu.memory import round_up
from outlast.backends.cpu.recorder import GroupCache, Recorder, Rows
from outlast.backends.cpu.weight_file import PackedWeights, WeightLayout
from outlast.backends.protocol import RECORD_BYTES, Draw, DrawFailure, Drawn, LastingMemory, Ops
from outlast.backends.weights import Weight, WeightReader
from outlast.common.errors import InvalidInputError
from outlast.common.messages import BLOCK_TOKENS, Score
from outlast.common.progress import ProgressPage

assert _native.CACHE_BLOCK_TOKENS == BLOCK_TOKENS

_WEIGHT_BITS = {None: 12, "int8": 8}
_FAILURES = {
    _native.NON_FINITE_LOGITS: DrawFailure.NON_FINITE_LOGITS,
    _native.NO_TOKEN_ALLOWED: DrawFailure.NO_TOKEN_ALLOWED,
}


class CpuBackend:
    _weights: PackedWeights

    def __init__(
        self,
        *,
        instruction_set: str | None,
        threads: int,
        quantization: str | None,
        progress: ProgressPage,
        weights_fd: int,
        cache_fd: int,
    ) -> None:
        name = instruction_set or next(name for name, runs in _native.instruction_sets().items() if runs)
        try:
            self._device = _native.Device(name, threads, progress.counter)
        except ValueError as error:
            raise InvalidInputError(str(error), "instruction_set") from None
        self._bits = _WEIGHT_BITS[quantization]
        self._weights_fd, self._cache_fd = weights_fd, cache_fd
        self._caches: list[GroupCache] = []
        self.description = f"{name} kernels at {quantization or '16-bit'} precision, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight]) -> int:
        return WeightLayout(self._device, weights, self._bits).size

    def load_weights(self, weights: Sequence[Weight], open_reader: Callable[[], WeightReader]) -> None:
        self._weights = WeightLayout(self._device, weights, self._bits).open(self._weights_fd, open_reader)

    def cache_block_bytes(self, group: CacheGroup) -> int:
        padded_dim = round_up(group.spec.head_dim, _native.CACHE_DIM_MULTIPLE)
        return group.layers * group.spec.kv_heads * 2 * BLOCK_TOKENS * padded_dim * 2

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> list[LastingMemory]:
        """A block is contiguous, and takes memory only once it is written."""
        widths = [width for group in groups for width in (self.cache_block_bytes(group), RECORD_BYTES)]
        ends = np.cumsum([round_up(blocks * width, mmap.PAGESIZE) for width in widths])
        size = round_up(int(ends[-1]), _native.HUGE_PAGE_BYTES)
        os.ftruncate(self._cache_fd, size)
        regions = np.split(_native.map_file(self._cache_fd, size, writable=True), ends[:-1])
        tables = [part[: blocks * width].reshape(blocks, width) for part, width in zip(regions, widths, strict=True)]
        memories = [LastingMemory(*tables[at : at + 2]) for at in range(0, len(tables), 2)]
        for group, memory in zip(groups, memories, strict=True):
            halves = memory.blocks.view(np.uint16).reshape(blocks, group.layers, group.spec.kv_heads, 2, -1)
            self._caches.append(GroupCache(group.spec, halves))
        return memories

    def record(self, function: Callable[[Ops[Rows]], Rows], max_rows: int) -> Recorder:
        return Recorder(self._device, self._weights, self._caches, function, max_rows)

    def sample(self, logits: Rows, draws: list[Draw]) -> list[Drawn]:
        return [
            _FAILURES.get(token_id) or (token_id, Score(*score) if score else None)
            for token_id, score in self._device.sample(logits.buffer, draws)
        ]
