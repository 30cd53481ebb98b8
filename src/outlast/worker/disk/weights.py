"""A model's packed weights on disk, from which a later start fills its memory file.

They are copied and never mapped, since later damage to a mapped file would reach the running model unchecked.
They are cut into pieces, so that a program that ends before all are written leaves less to do for the next.
A piece is a checksum, the memory file's header and a part of the rest.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash
from numpy.typing import NDArray

from outlast import _native
from outlast.backends.cpu.pages import place_pages
from outlast.backends.cpu.weight_file import HEADER_BYTES
from outlast.common import machine
from outlast.common.disk_cache import DiskCache, discard, touch
from outlast.common.logs import gib, warn_once

_PIECE_BYTES = 64 * _native.HUGE_PAGE_BYTES
_SLICE_BYTES = 1 << 19  # hashed while it is still in the CPU's cache
_CHECKSUM_BYTES = 16
_MOST_THREADS = 8
_IN_USE_NS = 60 * 10**9  # loaded weights count as newer than the blocks that they are about to produce


class WeightPieces:
    def __init__(self, cache: DiskCache, key: bytes, fd: int, size: int) -> None:
        """`fd` is the memory file, which has `size` bytes once it is filled."""
        self._cache, self._key, self._fd, self._size = cache, key, fd, size
        group = cache.group("weights", key.hex())
        self._pieces = {
            f"{group}/{number}": slice(max(start, HEADER_BYTES), min(start + _PIECE_BYTES, size))
            for number, start in enumerate(range(0, size, _PIECE_BYTES))
        }

    def restore(self, threads: int, on_loaded: Callable[[float], None]) -> bool:
        """Fills the memory file. If that fails it is left without a header, and so is packed as usual."""
        if not self.touch():
            return False
        is_tight = machine.available_memory_bytes() < 2 * self._size
        machine.resize_for_weights(self._fd, self._size)
        memory, headers = _native.map_file(self._fd, self._size, writable=True), set()
        with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
            pieces = pool.map(lambda path: self._read(path, memory, evicts=is_tight), self._pieces)
            for count, header in enumerate(pieces, 1):
                headers.add(header)
                if not header or len(headers) > 1:
                    pool.shutdown(cancel_futures=True)
                    warn_once("The packed weights in state_dir are damaged, so the checkpoint is read again.")
                    for path in self._pieces:
                        discard(path)
                    return False
                on_loaded(count / len(self._pieces))
        os.pwrite(self._fd, headers.pop(), 0)
        return True

    def touch(self) -> bool:
        """Notes that the weights are in use. Returns whether every piece is there."""
        used_at_ns = time.time_ns() + _IN_USE_NS
        return False not in [touch(path, used_at_ns) for path in self._pieces]

    def save(self) -> None:
        """Writes the pieces that are missing."""
        memory = _native.map_file(self._fd, self._size, writable=False)
        header = memory[:HEADER_BYTES].tobytes()
        try:
            if not self._cache.could_hold(self._size):
                warn_once(f"The packed weights take {gib(self._size)}, too much for disk_cache_bytes or the disk.")
                return
            for path, part in self._pieces.items():
                if not os.path.exists(path):
                    checksum = self._checksum(part, header)
                    checksum.update(memory[part].data)
                    self._cache.put(path, [checksum.digest(), header, memory[part].data], time.time_ns() + _IN_USE_NS)
        except OSError as error:
            warn_once(f"The packed weights cannot be written to state_dir: {error.strerror or error}.")

    def _read(self, path: str, memory: NDArray[np.uint8], *, evicts: bool) -> bytes:
        """Returns the header, or b"" if the piece is damaged or gone."""
        part, page = self._pieces[path], _native.HUGE_PAGE_BYTES
        place_pages(memory, range(part.start // page, part.stop // page))
        try:
            with open(path, "rb") as file:
                expected, header = file.read(_CHECKSUM_BYTES), file.read(HEADER_BYTES)
                checksum = self._checksum(part, header)
                for start in range(part.start, part.stop, _SLICE_BYTES):
                    file.readinto(data := memory[start : min(start + _SLICE_BYTES, part.stop)].data)
                    checksum.update(data)
                if evicts:  # or the pieces yet to be read would leave the page cache
                    machine.drop_from_page_cache(file.fileno())
        except OSError:
            return b""
        return header if checksum.digest() == expected else b""

    def _checksum(self, part: slice, header: bytes) -> xxhash.xxh3_128:
        """It covers the piece's place, so that no other file can stand in for it."""
        return xxhash.xxh3_128(self._key + part.start.to_bytes(8) + header)
