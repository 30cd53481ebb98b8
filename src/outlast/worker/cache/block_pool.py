"""The blocks of the KV cache: who holds each, and which can be found again by its hash."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from outlast.worker.cache.block_index import BlockIndex


class BlockPool:
    """A block is held, or empty, or idle: held by nobody and still worth finding."""

    def __init__(self, size: int, block_index: BlockIndex | None = None) -> None:
        self.size = size
        self._block_index = block_index
        self._holders = [0] * size
        self._hashes: dict[int, bytes] = {}
        # Two sequences can compute the same block. Each copy is listed, so it survives the other's eviction.
        self._copies: dict[bytes, list[int]] = {}
        inherited = block_index.entries() if block_index else {}
        for block, block_hash in inherited.items():
            self.publish(block, block_hash)
        self._unverified = set(inherited)
        self._idle = OrderedDict.fromkeys(inherited)  # the first is evicted first
        # A stack, so that memory already touched is used again before any other.
        self._empty = [block for block in reversed(range(size)) if block not in inherited]

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def lists(self, block_hash: bytes) -> bool:
        """Like `find`, without the cost of checking an inherited block."""
        return block_hash in self._copies

    def lists_each(self, block_hashes: list[bytes]) -> bytes:
        """A byte for each, which is 1 if it is listed."""
        return bytes(map(self._copies.__contains__, block_hashes))

    def find_each(self, block_hashes: list[bytes]) -> list[int] | None:
        """Of listed blocks. None if one turns out to be damaged."""
        if self._unverified and None in list(map(self.find, block_hashes)):
            return None
        return [copies[-1] for copies in map(self._copies.__getitem__, block_hashes)]

    def find(self, block_hash: bytes) -> int | None:
        while copies := self._copies.get(block_hash):
            block = copies[-1]
            if block not in self._unverified or (self._block_index and self._block_index.is_intact(block)):
                self._unverified.discard(block)
                return block
            self.forget(block)
        return None

    def count_idle(self, blocks: list[int]) -> int:
        return len(self._idle.keys() & blocks)

    def hold(self, *blocks: int) -> None:
        holders = self._holders
        for block in blocks:
            if not holders[block]:
                del self._idle[block]
            holders[block] += 1

    def allocate(self) -> int:
        if not self._empty:
            self.forget(next(iter(self._idle)))
        block = self._empty.pop()
        self._holders[block] = 1
        return block

    def release(self, *blocks: int, evict_first: bool = False) -> None:
        holders = self._holders
        for block in blocks:
            holders[block] -= 1
            if holders[block]:
                continue
            if block not in self._hashes:
                self._empty.append(block)
                continue
            self._idle[block] = None
            if evict_first:
                self._idle.move_to_end(block, last=False)

    def publish(self, block: int, block_hash: bytes) -> None:
        self._hashes[block] = block_hash
        self._copies.setdefault(block_hash, []).append(block)

    def record(self, block: int) -> None:
        """Leaves a published block to later workers, now that it has been computed."""
        if self._block_index and block in self._hashes:
            self._block_index.record(block, self._hashes[block])

    def forget(self, block: int) -> None:
        """Nobody finds this block again, in this worker or a later one."""
        block_hash = self._hashes.pop(block, None)
        if block_hash is None:
            return
        self._copies[block_hash].remove(block)
        if not self._copies[block_hash]:
            del self._copies[block_hash]
        self._unverified.discard(block)
        if self._block_index:
            self._block_index.erase(block)
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)

    def check(self, tables: Iterable[Iterable[int]]) -> None:
        """Asserts the pool's invariants, given every block table that uses it."""
        held = Counter(block for table in tables for block in table if block >= 0)
        assert self._holders == [held[block] for block in range(self.size)], "holder counts are wrong"
        assert sorted([*held, *self._idle, *self._empty]) == list(range(self.size)), "a block is lost or doubled"
        assert all(block in self._hashes for block in self._idle), "an idle block has no hash"
        assert not any(block in self._hashes for block in self._empty), "an empty block has a hash"
        listed = {block: block_hash for block_hash, copies in self._copies.items() for block in copies}
        assert listed == self._hashes, "the two hash tables disagree"
