"""Persists the prefix cache's index, so that a restarted worker can reuse the KV blocks.

A record is a block's hash and a checksum of that hash and the contents. A torn record or an overwritten
block fails the check, so write order does not matter and a crash at any moment costs at most a cache miss.
"""

from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from outlast.backends.protocol import CacheMemory

CHECKSUM_BYTES = 16
_HASH, _CHECKSUM = slice(0, 32), slice(32, 32 + CHECKSUM_BYTES)


def checksum_of(block_hash: bytes, contents: NDArray[np.uint8]) -> bytes:
    checksum = xxhash.xxh3_128(block_hash)
    checksum.update(contents.data)
    return checksum.digest()


class BlockCopy(NamedTuple):
    """A block outside of its pool."""

    block_hash: bytes
    checksum: bytes
    contents: NDArray[np.uint8]

    def is_intact(self) -> bool:
        return self.checksum == checksum_of(self.block_hash, self.contents)


class BlockIndex:
    def __init__(self, memory: CacheMemory) -> None:
        self._blocks, self._records = memory
        self.block_bytes: int = self._blocks.shape[1]

    def entries(self) -> dict[int, bytes]:
        """The hash that each recorded block claims to have."""
        recorded = np.flatnonzero(self._records.view(np.uint64).any(axis=1))
        return {int(block): self._records[block, _HASH].tobytes() for block in recorded}

    def record(self, block: int, block_hash: bytes) -> None:
        self._write_record(block, block_hash, checksum_of(block_hash, self._blocks[block]))

    def erase(self, block: int) -> None:
        self._records[block] = 0

    def is_intact(self, block: int) -> bool:
        record: bytes = self._records[block].tobytes()
        return record[_CHECKSUM] == checksum_of(record[_HASH], self._blocks[block])

    def copy_out(self, block: int, block_hash: bytes, out: NDArray[np.uint8]) -> BlockCopy | None:
        """Copies a block if it has this hash. Any thread may, since a copy that a step has torn fails the check."""
        record = self._records[block].tobytes()
        if record[_HASH] != block_hash:
            return None
        out[:] = self._blocks[block]
        copy = BlockCopy(block_hash, record[_CHECKSUM], out)
        return copy if copy.is_intact() else None

    def copy_in(self, block: int, copy: BlockCopy) -> None:
        self._blocks[block] = copy.contents
        self._write_record(block, copy.block_hash, copy.checksum)

    def _write_record(self, block: int, block_hash: bytes, checksum: bytes) -> None:
        self._records[block, : _CHECKSUM.stop] = np.frombuffer(block_hash + checksum, np.uint8)
