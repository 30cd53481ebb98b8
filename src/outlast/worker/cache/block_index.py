"""Persists the prefix cache's index, so that a restarted worker can reuse the KV blocks.

A record is a block's hash and a checksum of that hash and the contents. A torn record or an overwritten
block fails the check, so write order does not matter and a crash at any moment costs at most a cache miss.
"""

import numpy as np
import xxhash

from outlast.backends.protocol import CacheMemory

_HASH, _CHECKSUM = slice(0, 32), slice(32, 48)


class BlockIndex:
    def __init__(self, memory: CacheMemory) -> None:
        self._blocks, self._records = memory

    def entries(self) -> dict[int, bytes]:
        """The hash that each recorded block claims to have."""
        recorded = np.flatnonzero(self._records.view(np.uint64).any(axis=1))
        return {int(block): self._records[block, _HASH].tobytes() for block in recorded}

    def record(self, block: int, block_hash: bytes) -> None:
        self._records[block, _HASH] = np.frombuffer(block_hash, np.uint8)
        self._records[block, _CHECKSUM] = np.frombuffer(self._checksum(block), np.uint8)

    def erase(self, block: int) -> None:
        self._records[block] = 0

    def is_intact(self, block: int) -> bool:
        return self._records[block, _CHECKSUM].tobytes() == self._checksum(block)

    def _checksum(self, block: int) -> bytes:
        checksum = xxhash.xxh3_128(self._records[block, _HASH].data)
        checksum.update(self._blocks[block].data)
        return checksum.digest()
