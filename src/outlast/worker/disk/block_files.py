"""One model's KV blocks and recurrent states on disk. Each is a file: a checksum, the contents and zeros."""

import contextlib
import mmap
import os
import re
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from outlast.common.disk_cache import PAGE_BYTES, DiskCache, discard, touch
from outlast.common.logs import warn_once
from outlast.common.sizes import round_up
from outlast.worker.cache.block_hashes import group_of
from outlast.worker.cache.block_index import CHECKSUM_BYTES, BlockCopy, BlockIndex, checksum_of
from outlast.worker.cache.disk_tier import Offer
from outlast.worker.sequence import NO_BLOCK

_HASH = re.compile("[0-9a-f]{64}")
_MOST_OFFERS = 1 << 14  # that wait for a slow disk
_NS_PER_BLOCK = 1000  # a block counts as this much older than the one before it, and so is evicted first


class GroupMemory(NamedTuple):
    """Where a cache group's blocks are."""

    pool: BlockIndex
    used_bytes: int  # the rest of a block may hold another request's leftovers


class BlockFiles:
    """A `BlockStore`. One thread calls `write_offered` and `scan`, and any thread may `read`."""

    def __init__(self, cache: DiskCache, key: bytes, groups: Mapping[int, GroupMemory]) -> None:
        """The files' names begin with `key`, which differs for any other model or arithmetic."""
        self._cache, self._prefix, self.groups = cache, f"{key.hex()}-", groups
        self.stored: dict[bytes, str] = {}  # the folder that has each
        self._offers: deque[Offer] = deque(maxlen=_MOST_OFFERS)
        self._dropped: deque[str] = deque()
        largest = max(group.pool.block_bytes for group in groups.values())
        self._buffer = np.frombuffer(mmap.mmap(-1, CHECKSUM_BYTES + largest + PAGE_BYTES), np.uint8)  # on a page

    @property
    def has_work(self) -> bool:
        return bool(self._offers)

    def offer(self, offer: Offer) -> None:
        self._offers.append(offer)

    def drop(self, hashes: list[bytes]) -> None:
        for block_hash in hashes:
            if folder := self.stored.pop(block_hash, None):
                self._dropped.append(self._path(folder, block_hash))

    def scan(self) -> None:
        stored, folders = {}, dict[str, str]()
        for file in self._cache.files("blocks"):
            if file.name.startswith(self._prefix) and _HASH.fullmatch(digits := file.name.removeprefix(self._prefix)):
                folder = os.path.dirname(file.path)
                stored[bytes.fromhex(digits)] = folders.setdefault(folder, folder)
        self.stored = stored

    def read(self, block_hash: bytes) -> BlockCopy | None:
        """Returns None if the file is gone or damaged, and then forgets it."""
        if not (folder := self.stored.get(block_hash)):
            return None
        path, contents = self._path(folder, block_hash), np.zeros(self.size_of(block_hash), np.uint8)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            copy = BlockCopy(block_hash, file.read(CHECKSUM_BYTES), contents)
            file.readinto(contents.data)
            if copy.is_intact():
                return copy
        self.stored.pop(block_hash, None)
        discard(path)
        return None

    def size_of(self, block_hash: bytes) -> int:
        return self.groups[group_of(block_hash)].pool.block_bytes

    def write_offered(self) -> None:
        while self._dropped:
            discard(self._dropped.popleft())
        offered: dict[bytes, tuple[int, int, str]] = {}
        for _ in range(len(self._offers)):
            owner, first, hashes, blocks = self._offers.popleft()
            folder = self._cache.group("blocks", owner)
            for index, (block_hash, block) in enumerate(zip(hashes, blocks, strict=True), first):
                if block != NO_BLOCK or (block_hash in self.stored and block_hash not in offered):
                    offered[block_hash] = index, block, folder
        now = time.time_ns()
        # Blocks in use are marked first, or making room for the new ones could evict them.
        lacking = [
            each for each, (index, _, _) in offered.items() if not self._touch(each, now - index * _NS_PER_BLOCK)
        ]
        for block_hash in sorted(lacking, key=offered.__getitem__):
            index, block, folder = offered[block_hash]
            try:
                self._write(block_hash, block, folder, now - index * _NS_PER_BLOCK)
            except (NotADirectoryError, FileNotFoundError):
                pass  # its owner has been deleted, or the cache has
            except OSError as error:
                warn_once(f"The prefix cache cannot be written to state_dir: {error.strerror or 'it has no room'}.")
                break

    def _touch(self, block_hash: bytes, used_at_ns: int) -> bool:
        if (folder := self.stored.get(block_hash)) and touch(self._path(folder, block_hash), used_at_ns):
            return True
        self.stored.pop(block_hash, None)
        return False

    def _write(self, block_hash: bytes, block: int, folder: str, used_at_ns: int) -> None:
        pool, used_bytes = self.groups[group_of(block_hash)]
        contents = self._buffer[CHECKSUM_BYTES:][: pool.block_bytes]
        if block == NO_BLOCK or not (copy := pool.copy_out(block, block_hash, contents)):
            return
        end = CHECKSUM_BYTES + used_bytes
        self._buffer[end : CHECKSUM_BYTES + pool.block_bytes + PAGE_BYTES] = 0
        checksum = copy.checksum if used_bytes == pool.block_bytes else checksum_of(block_hash, contents)
        self._buffer[:CHECKSUM_BYTES] = np.frombuffer(checksum, np.uint8)
        # The block is in memory already, and filling the page cache would be most of the cost of writing it.
        pages = self._buffer[: round_up(end, PAGE_BYTES)].data
        self._cache.put(self._path(folder, block_hash), [pages], used_at_ns, is_direct=True)
        self.stored[block_hash] = folder

    def _path(self, folder: str, block_hash: bytes) -> str:
        return f"{folder}/{self._prefix}{block_hash.hex()}"
