"""The KV cache manager: allocates each sequence's blocks in every cache group, and its recurrent state slots."""

import itertools
import operator
from array import array
from collections.abc import Container, Iterator
from typing import NamedTuple

from outlast.backends.batch import NO_STATE
from outlast.common.cache_geometry import CacheGeometry, first_block_seen
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.worker.cache.block_hashes import STATE_GROUP, group_of
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.disk_tier import DiskTier
from outlast.worker.cache.states import ON_DISK, States, snapshot_hash
from outlast.worker.sequence import NO_BLOCK, Sequence


class Prefix(NamedTuple):
    """A prefix cache hit: the position at which a sequence can resume, and each cache group's blocks up to there."""

    tokens: int
    tables: list["array[int]"]
    blocks: list[int]  # every block in `tables`
    state: int | None = NO_STATE  # the snapshot's slot; None if the step being planned will save it
    fork: int = 0  # the length of the hit if the recurrent state were not needed
    on_disk: tuple[tuple[bytes, int], ...] = ()  # the hash and index of each block that `tables` lacks so far


class KvCache:
    def __init__(
        self, pool: BlockPool, geometry: CacheGeometry, states: States | None = None, disk: DiskTier | None = None
    ) -> None:
        self.pool, self._geometry, self.states, self._disk = pool, geometry, states, disk
        self.capacity_tokens = geometry.tokens_held(pool.size)

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def tokens_to_compute(self, sequence: Sequence) -> int:
        """The tokens to prefill if the sequence were admitted now and no block from an earlier worker were corrupt."""
        return len(sequence.token_ids) - self._cached_blocks(sequence)[0] * BLOCK_TOKENS

    def find_prefix(self, sequence: Sequence) -> Prefix:
        while not (prefix := self._prefix_of(sequence, *self._cached_blocks(sequence))):
            pass  # a corrupt block has now been dropped, so the next prefix is shorter
        return prefix

    def awaits_read(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether a part of the prefix is on its way from disk for another sequence."""
        hashes = [block_hash for block_hash, _ in prefix.on_disk]
        hashes += [snapshot_hash(sequence, prefix.tokens)] if prefix.state == ON_DISK else []
        return bool(self._disk and self._disk.is_reading_any(hashes))

    def blocks_needed(self, sequence: Sequence) -> int:
        return self._geometry.blocks_needed(len(sequence.token_ids))

    def blocks_short(self, sequence: Sequence, prefix: Prefix) -> int:
        """How many more blocks must be free to admit the sequence."""
        missing = sum(self._missing(prefix.tables, prefix.tokens, len(sequence.token_ids)))
        return missing + len(prefix.on_disk) + self.pool.count_idle(prefix.blocks) - self.pool.free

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
        reads = {}
        for block_hash, index in prefix.on_disk:
            reads[block_hash] = prefix.tables[group_of(block_hash)][index] = self.pool.allocate()
        if sequence.state and prefix.state == ON_DISK:
            reads[snapshot_hash(sequence, prefix.tokens)] = sequence.state.snapshot
        if self._disk and reads:
            self._disk.begin_read(sequence, reads)
        return self.grow(sequence)

    def finish_read(self, sequence: Sequence, missed: frozenset[bytes]) -> None:
        """Adds the blocks that have come from disk to the prefix cache."""
        assert self._disk
        assert sequence.reading
        for block_hash, block in sequence.reading.blocks:
            if block_hash not in missed:
                pool = self.states.pool if self.states and group_of(block_hash) == STATE_GROUP else self.pool
                pool.publish(block, block_hash)
        self._disk.end_read(sequence)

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
        if self._disk and (first := start // BLOCK_TOKENS) < (stop := end // BLOCK_TOKENS):
            for group, table in enumerate(sequence.block_tables):
                hashes = [sequence.hashes.at(group, index) for index in range(first, stop)]
                self._disk.offer(sequence, first, hashes, table[first:stop])

    def release(self, sequence: Sequence, *, tainted: bool = False) -> None:
        if self._disk:
            self._settle_on_disk(self._disk, sequence, tainted=tainted)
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

    def _settle_on_disk(self, disk: DiskTier, sequence: Sequence, *, tainted: bool) -> None:
        """Offers the whole sequence, so that on disk too the end of a prefix is evicted before its start."""
        disk.end_read(sequence)
        count = min(sequence.computed, len(sequence.token_ids) if tainted else sequence.known_tokens) // BLOCK_TOKENS
        count, tables = max(count, 0), dict(enumerate(sequence.block_tables))
        if state := sequence.state:
            tables[STATE_GROUP] = slots = array("i", [NO_BLOCK] * count)
            if 0 < state.snapshot_position <= count * BLOCK_TOKENS:
                slots[state.snapshot_position // BLOCK_TOKENS - 1] = state.snapshot
        for group, table in tables.items():
            if tainted:
                disk.store.drop(sequence.hashes.first(group, count))
            else:
                disk.offer(sequence, 0, sequence.hashes.first(group, count), table[:count])

    def _prefix_of(self, sequence: Sequence, blocks: int, fork: int) -> Prefix | None:
        """Returns None if a part of it turns out to be corrupt or gone."""
        tokens, stored = blocks * BLOCK_TOKENS, self._stored_for(sequence)
        tables, held, on_disk = [], list[int](), []
        for group, window in enumerate(self._geometry.windows):
            first = first_block_seen(window, tokens)
            found = self.pool.find_each(hashes := sequence.hashes.first(group, blocks)[first:])
            tables.append(array("i", [NO_BLOCK] * first + found))
            if NO_BLOCK in found:
                on_disk += [(hashes[at], first + at) for at, block in enumerate(found) if block == NO_BLOCK]
                found = [block for block in found if block != NO_BLOCK]
            held += found
        if not all(block_hash in stored for block_hash, _ in on_disk):
            return None
        state = self.states.find(sequence, tokens) if self.states else NO_STATE
        if self.states and state is None and not self.states.contains(sequence, blocks):
            if snapshot_hash(sequence, tokens) not in stored:
                return None
            state = ON_DISK
        return Prefix(tokens, tables, held, state, fork * BLOCK_TOKENS, tuple(on_disk))

    def _stored_for(self, sequence: Sequence) -> Container[bytes]:
        return self._disk.stored_for(sequence) if self._disk else ()

    def _contains_each(self, hashes: list[bytes], stored: Container[bytes]) -> bytes:
        in_memory = self.pool.contains_each(hashes)
        return bytes(map(operator.or_, in_memory, map(stored.__contains__, hashes))) if stored else in_memory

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
        windows, most, stored = self._geometry.windows, sequence.reusable_blocks, self._stored_for(sequence)
        cached = [self._contains_each(sequence.hashes.first(group, most), stored) for group in range(len(windows))]
        for window, flags in zip(windows, cached, strict=True):
            most = min(most, flags.rfind(1) + 1 if window else (flags + b"\0").index(0))
        fork = 0
        for blocks in range(most, 0, -1):
            seen = (first_block_seen(window, blocks * BLOCK_TOKENS) for window in windows)
            if all(flags.find(0, first, blocks) < 0 for first, flags in zip(seen, cached, strict=True)):
                fork = fork or blocks
                has_state = not self.states or self.states.contains(sequence, blocks)
                if has_state or snapshot_hash(sequence, blocks * BLOCK_TOKENS) in stored:
                    return blocks, fork
        return 0, fork
