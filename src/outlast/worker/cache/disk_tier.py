"""The scheduler's side of the prefix cache on disk: what is there, what is being read, and what is worth keeping."""

import itertools
from collections import abc
from typing import NamedTuple, Protocol

from outlast.worker.plan import ReadBlocks
from outlast.worker.sequence import Sequence


class Offer(NamedTuple):
    """Consecutive blocks of one cache group that were in use just now. They may be overwritten at any moment."""

    owner: str
    first: int  # the index of the first of them in its sequence
    hashes: list[bytes]
    blocks: abc.Sequence[int]  # NO_BLOCK for one that is no longer in memory


class BlockStore(Protocol):
    """Stores blocks in the background. None of these waits for the disk."""

    @property
    def stored(self) -> abc.Container[bytes]:
        """The hashes that are probably on disk. Another thread may change it."""

    def offer(self, offer: Offer) -> None:
        """Writes those of the blocks that it lacks, and notes the use of the others."""

    def drop(self, hashes: list[bytes]) -> None: ...


class DiskTier:
    def __init__(self, store: BlockStore) -> None:
        self.store = store
        self._numbers = itertools.count()
        self._being_read: set[bytes] = set()

    def stored_for(self, sequence: Sequence) -> abc.Container[bytes]:
        """A suspect gets nothing, since all other sequences would wait while it was read."""
        return () if sequence.alone_until else self.store.stored

    def is_reading_any(self, hashes: abc.Iterable[bytes]) -> bool:
        return not self._being_read.isdisjoint(hashes)

    def begin_read(self, sequence: Sequence, blocks: dict[bytes, int]) -> None:
        sequence.reading = ReadBlocks(sequence.id, next(self._numbers), tuple(blocks.items()))
        self._being_read.update(blocks)

    def end_read(self, sequence: Sequence) -> None:
        if sequence.reading:
            self._being_read.difference_update(block_hash for block_hash, _ in sequence.reading.blocks)
            sequence.reading = None

    def offer(self, sequence: Sequence, first: int, hashes: list[bytes], blocks: abc.Sequence[int]) -> None:
        if hashes and (owner := sequence.params.cache_owner) is not None:
            self.store.offer(Offer(owner, first, hashes, blocks))
