"""The KV block allocator: reference counts, lookup by hash and LRU eviction."""

from collections import OrderedDict

from outlast.worker.cache.block_index import BlockIndex
from outlast.worker.sequence import NO_BLOCK


class BlockPool:
    """Each block is held (referenced), idle (unreferenced, but still in the prefix cache) or empty."""

    def __init__(self, size: int, block_index: BlockIndex | None = None, max_idle: int | None = None) -> None:
        """Past `max_idle` idle blocks, one is evicted before an empty one is touched."""
        self.size, self._max_idle = size, size if max_idle is None else max_idle
        self._block_index = block_index
        self._ref_counts = [0] * size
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
        return self._ref_counts[block] > 0

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def contains(self, block_hash: bytes) -> bool:
        """Whether a block has this hash. Unlike `find`, this does not verify a block from an earlier worker."""
        return block_hash in self._copies

    def contains_each(self, block_hashes: list[bytes]) -> bytes:
        """Returns one byte per hash: 1 if the pool contains it, else 0."""
        return bytes(map(self._copies.__contains__, block_hashes))

    def find_each(self, block_hashes: list[bytes]) -> list[int]:
        """Returns each hash's block, or NO_BLOCK if the pool has none or it turns out to be corrupt."""
        if self._unverified:
            return [NO_BLOCK if block is None else block for block in map(self.find, block_hashes)]
        return [copies[-1] if copies else NO_BLOCK for copies in map(self._copies.get, block_hashes)]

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
        ref_counts = self._ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self._idle[block]
            ref_counts[block] += 1

    def allocate(self) -> int:
        if not self._empty or len(self._idle) > self._max_idle:
            self.forget(next(iter(self._idle)))
        block = self._empty.pop()
        self._ref_counts[block] = 1
        return block

    def release(self, *blocks: int, evict_first: bool = False) -> None:
        ref_counts = self._ref_counts
        for block in blocks:
            ref_counts[block] -= 1
            if ref_counts[block]:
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
        """Persists a published block's hash for later workers. Call it once the block is computed."""
        if self._block_index and block in self._hashes:
            self._block_index.record(block, self._hashes[block])

    def forget(self, block: int) -> None:
        """Removes a block from the prefix cache, for this worker and for later ones."""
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
