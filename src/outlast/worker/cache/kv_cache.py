"""The KV cache manager: allocates each sequence's blocks in every cache group, and its recurrent state slots."""

import itertools
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from outlast.backends.batch import NO_STATE
from outlast.common.cache_geometry import CacheGeometry, first_block_seen
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.states import States
from outlast.worker.sequence import NO_BLOCK, Sequence


class Prefix(NamedTuple):
    """A prefix cache hit: the position at which a sequence can resume, and each cache group's blocks up to there."""

    tokens: int
    tables: list["array[int]"]
    blocks: list[int]  # every block in `tables`
    state: int | None = NO_STATE  # the snapshot's slot; None if the step being planned will save it
    fork: int = 0  # the length of the hit if the recurrent state were not needed


class KvCache:
    def __init__(self, pool: BlockPool, geometry: CacheGeometry, states: States | None = None) -> None:
        self.pool, self._geometry, self.states = pool, geometry, states
        self.capacity_tokens = geometry.tokens_held(pool.size)

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def tokens_to_compute(self, sequence: Sequence) -> int:
        """The tokens to prefill if the sequence were admitted now and no block from an earlier worker were corrupt."""
        return len(sequence.token_ids) - self._cached_blocks(sequence)[0] * BLOCK_TOKENS

    def find_prefix(self, sequence: Sequence) -> Prefix:
        while True:
            (blocks, fork), tables, held, intact = self._cached_blocks(sequence), [], [], True
            for group, window in enumerate(self._geometry.windows):
                first = first_block_seen(window, blocks * BLOCK_TOKENS)
                found = self.pool.find_each(sequence.hashes.first(group, blocks)[first:])
                intact &= found is not None  # a corrupt block has now been dropped, so the retry ends sooner
                tables.append(array("i", [NO_BLOCK] * first + (found or [])))
                held += found or []
            state = self.states.find(sequence, blocks * BLOCK_TOKENS) if self.states else NO_STATE
            if intact and (state is not None or (self.states and self.states.contains(sequence, blocks))):
                return Prefix(blocks * BLOCK_TOKENS, tables, held, state, fork * BLOCK_TOKENS)

    def blocks_needed(self, sequence: Sequence) -> int:
        return self._geometry.blocks_needed(len(sequence.token_ids))

    def blocks_short(self, sequence: Sequence, prefix: Prefix) -> int:
        """How many more blocks must be free to admit the sequence."""
        missing = sum(self._missing(prefix.tables, prefix.tokens, len(sequence.token_ids)))
        return missing + self.pool.count_idle(prefix.blocks) - self.pool.free

    def own_blocks(self, sequence: Sequence) -> int:
        """A lower bound on the blocks that preempting the sequence would free."""

        def is_own(block: int) -> bool:
            return block != NO_BLOCK and not self.pool.is_shared(block)

        return sum(len(list(itertools.takewhile(is_own, reversed(table)))) for table in sequence.block_tables)

    def admit(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Allocates blocks for all of the tokens (or a window's worth) or fails, so a long prefill seldom stalls."""
        if self.blocks_short(sequence, prefix) > 0 or prefix.state is None:
            return False
        if self.states and not self.states.admit(sequence, prefix.tokens, prefix.state, prefix.fork):
            return False
        sequence.computed, sequence.block_tables = prefix.tokens, prefix.tables
        self.pool.hold(*prefix.blocks)
        return self.grow(sequence)

    def grow(self, sequence: Sequence, ahead: int = 0) -> bool:
        """Frees the blocks behind the sequence's sliding windows, and allocates those for its next step.

        That step may have `ahead` more tokens than the sequence has now.
        """
        tables, computed, tokens = sequence.block_tables, sequence.computed, len(sequence.token_ids) + ahead
        if tokens == computed + 1 and computed % BLOCK_TOKENS:
            return True  # most decode steps
        for window, table in zip(self._geometry.windows, tables, strict=True):
            index = self._geometry.span(window, computed, tokens).start - 1
            while index >= 0 and table[index] != NO_BLOCK:
                self.pool.release(table[index])
                table[index] = NO_BLOCK
                index -= 1
        missing = self._missing(tables, computed, tokens)
        if sum(missing) > self.pool.free:
            return False
        for table, count in zip(tables, missing, strict=True):
            table.extend(self.pool.allocate() for _ in range(count))
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds the blocks that a planned step will fill to the prefix cache.

        Other sequences can use them in that same step, since a layer stores all of its keys before it reads any.
        """
        for group, index, block in self._filled(sequence, start, end):
            self.pool.publish(block, sequence.hashes.at(group, index))

    def record(self, sequence: Sequence, start: int, end: int) -> None:
        for _, _, block in self._filled(sequence, start, end):
            self.pool.record(block)

    def release(self, sequence: Sequence, *, tainted: bool = False) -> None:
        if self.states:
            self.states.release(sequence, tainted=tainted)
        tables = sequence.block_tables
        for group, table in enumerate(tables) if tainted else ():
            for index, held in enumerate(table):
                block = self.pool.find(sequence.hashes.at(group, index)) if held == NO_BLOCK else held
                if block is not None:
                    self.pool.forget(block)
        # The end of a prefix is evicted before its start.
        by_position = itertools.chain.from_iterable(itertools.zip_longest(*tables, fillvalue=NO_BLOCK))
        self.pool.release(*reversed([block for block in by_position if block != NO_BLOCK]))
        sequence.block_tables, sequence.computed = [], 0

    def _missing(self, tables: list["array[int]"], computed: int, tokens: int) -> list[int]:
        spans = (self._geometry.span(window, computed, tokens) for window in self._geometry.windows)
        return [max(span.stop - len(table), 0) for span, table in zip(spans, tables, strict=True)]

    @staticmethod
    def _filled(sequence: Sequence, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            for group, table in enumerate(sequence.block_tables):
                yield group, index, table[index]

    def _cached_blocks(self, sequence: Sequence) -> tuple[int, int]:
        """The longest cached prefix, in blocks: first for all layers, then for the attention layers alone."""
        windows, most = self._geometry.windows, sequence.reusable_blocks
        cached = [self.pool.contains_each(sequence.hashes.first(group, most)) for group in range(len(windows))]
        for window, flags in zip(windows, cached, strict=True):
            most = min(most, flags.rfind(1) + 1 if window else (flags + b"\0").index(0))
        fork = 0
        for blocks in range(most, 0, -1):
            seen = (first_block_seen(window, blocks * BLOCK_TOKENS) for window in windows)
            if all(flags.find(0, first, blocks) < 0 for first, flags in zip(seen, cached, strict=True)):
                fork = fork or blocks
                if not self.states or self.states.contains(sequence, blocks):
                    return blocks, fork
        return 0, fork
