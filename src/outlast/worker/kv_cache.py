"""Gives sequences their blocks, in every cache group at once."""

from array import array
from collections.abc import Iterator

from outlast.common.messages import BLOCK_TOKENS
from outlast.worker.block_pool import BlockPool
from outlast.worker.sequence import Sequence, blocks_for


class KvCache:
    def __init__(self, pools: list[BlockPool]) -> None:
        self.pools = pools
        self.capacity_tokens = min(pool.size for pool in pools) * BLOCK_TOKENS

    @property
    def usage(self) -> float:
        return max(1 - pool.free / pool.size for pool in self.pools)

    def tokens_to_compute(self, sequence: Sequence) -> int:
        """If it were admitted now, and every inherited block were sound."""
        blocks = 0
        while blocks < sequence.reusable_blocks and all(pool.lists(sequence.block_hash(blocks)) for pool in self.pools):
            blocks += 1
        return len(sequence.token_ids) - blocks * BLOCK_TOKENS

    def admit(self, sequence: Sequence) -> bool:
        """Takes room for all of its tokens or for none, so a long prompt never stops halfway."""
        prefixes = [self._cached_prefix(pool, sequence) for pool in self.pools]
        hit = min(map(len, prefixes))
        tables = [array("i", prefix[:hit]) for prefix in prefixes]
        needed = blocks_for(len(sequence.token_ids))
        for pool, table in zip(self.pools, tables, strict=True):
            if needed - sum(map(pool.is_held, table)) > pool.free:
                return False
        sequence.block_tables, sequence.computed = tables, hit * BLOCK_TOKENS
        for pool, table in self._tables(sequence):
            for block in table:
                pool.hold(block)
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for the tokens that it has gained."""
        missing = blocks_for(len(sequence.token_ids)) - len(sequence.block_tables[0])
        if not missing:
            return True
        if any(missing > pool.free for pool in self.pools):
            return False
        for pool, table in self._tables(sequence):
            table.extend(pool.allocate() for _ in range(missing))
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offers the blocks that a planned step will fill.

        Others can use them in that same step, since a layer stores all of its keys before it reads any.
        """
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            for pool, table in self._tables(sequence):
                pool.publish(table[index], sequence.block_hash(index))

    def record(self, sequence: Sequence, start: int, end: int) -> None:
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            for pool, table in self._tables(sequence):
                pool.record(table[index])

    def release(self, sequence: Sequence, *, tainted: bool = False) -> None:
        for pool, table in self._tables(sequence):
            for block in reversed(table):  # the end of a prefix is evicted before its start
                if tainted:
                    pool.forget(block)
                pool.release(block)
        sequence.block_tables, sequence.computed = [], 0

    def _tables(self, sequence: Sequence) -> Iterator[tuple[BlockPool, "array[int]"]]:
        return zip(self.pools, sequence.block_tables, strict=False)

    @staticmethod
    def _cached_prefix(pool: BlockPool, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        for index in range(sequence.reusable_blocks):
            if (block := pool.find(sequence.block_hash(index))) is None:
                break
            blocks.append(block)
        return blocks
