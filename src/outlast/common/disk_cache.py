"""The caches in a state folder: files that share one size limit, and that anybody may delete at any time.

    caches/blocks/OWNER/NAME    KV blocks and recurrent states, by the stored object whose prompt they came from
    caches/weights/KEY/NUMBER   pieces of a model's packed weights
    caches/usage                about how many bytes those take; also the lock under which they are added

The files are the only index, so nothing can disagree with them. A file's mtime is the time of its last use.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct

from outlast.common import machine
from outlast.common.sizes import round_up
from outlast.common.state_folder import StateFolder

Kind: TypeAlias = Literal["blocks", "weights"]
Parts: TypeAlias = Sequence[bytes | memoryview]

DEFAULT_LIMIT_BYTES = 64 << 30
SWEEP_INTERVAL_S = 3600.0
PAGE_BYTES = 4096
_LIFETIME_NS = 7 * 24 * 3600 * 10**9  # since the last use
_TOMBSTONE_NS = 3600 * 10**9  # see `drop_blocks`
_SPARED_BYTES, _SPARED_SHARE = 8 << 30, 0.1  # the smaller of these stays free on the disk
_AFTER_EVICTION = 0.9  # of the room, since a sweep looks at every file
_ROOM, _UNFINISHED = "caches", "unfinished"
_GROUP_NAME = re.compile("[0-9a-f]{32}")

_sweepers: weakref.WeakKeyDictionary[StateFolder, Callable[[], object]] = weakref.WeakKeyDictionary()


class NoRoomError(OSError):
    """A file would not fit even if all others were evicted."""


class DiskCache(Struct, frozen=True):
    """Several processes may use one at the same time."""

    root: str
    limit_bytes: int

    def group(self, kind: Kind, name: str) -> str:
        """The path of a folder of files that belong together."""
        return f"{self.root}/{kind}/{_group_name(name)}"

    def files(self, kind: Kind) -> Iterator[os.DirEntry[str]]:
        return (file for group in self._groups(kind) for file in _entries(group.path))

    def could_hold(self, size_bytes: int) -> bool:
        with self._locked() as usage:
            used = _read_count(usage)
            return size_bytes <= _AFTER_EVICTION * self._room(self._sweep(usage) if used is None else used)

    def put(self, path: str, parts: Parts, used_at_ns: int, *, is_direct: bool = False) -> None:
        """Adds a file in one step, and evicts others to make room. Raises NotADirectoryError in a dropped group.

        With `is_direct`, parts that are whole pages of memory go past the page cache.
        """
        group, size = os.path.dirname(path), round_up(sum(map(len, parts)), PAGE_BYTES)
        with self._locked() as usage:
            used = _read_count(usage)
            if used is None or used + size > self._room(used):
                used = self._sweep(usage, size)
            if used + size > (room := self._room(used)):
                raise NoRoomError(f"it has room for {room:,} bytes")
            _write_count(usage, used + size)  # first, so that a kill can only make it too high
            if not os.path.lexists(group):
                for folder in (os.path.dirname(group), group):
                    Path(folder).mkdir(0o700, exist_ok=True)
            unfinished = f"{group}/{_UNFINISHED}"
            try:
                with open(unfinished, "wb", 0, opener=_open_private) as file:
                    for part in parts:
                        _write(file.fileno(), part, is_direct=is_direct)
                os.utime(unfinished, ns=(used_at_ns, used_at_ns))
                os.replace(unfinished, path)
            except OSError:
                discard(unfinished)
                raise

    def sweep(self) -> None:
        """Deletes the files that have expired, and the least recently used if the rest take too much room."""
        with self._locked() as usage:
            self._sweep(usage)

    def _sweep(self, usage: int, wanted_bytes: int = 0) -> int:
        """Returns the bytes in use."""
        now, kept = time.time_ns(), list[tuple[int, int, str]]()
        groups = [*self._groups("blocks"), *self._groups("weights")]
        for group in groups:
            for file in _entries(group.path) if group.is_dir(follow_symlinks=False) else [group]:
                with contextlib.suppress(FileNotFoundError):
                    found = file.stat(follow_symlinks=False)
                    lifetime_ns = _TOMBSTONE_NS if file is group else _LIFETIME_NS
                    if file.name == _UNFINISHED or abs(now - found.st_mtime_ns) > lifetime_ns:
                        discard(file.path)
                    elif file is not group:
                        kept.append((found.st_mtime_ns, round_up(found.st_size, PAGE_BYTES), file.path))
        used = sum(size for _, size, _ in kept)
        if wanted_bytes > (room := self._room(used)):
            wanted_bytes = 0  # evicting for it would be in vain
        if used + wanted_bytes > room:
            kept.sort(reverse=True)
            while kept and used + wanted_bytes > _AFTER_EVICTION * room:
                _, size, path = kept.pop()
                used -= size * discard(path)
        for group in groups:
            with contextlib.suppress(OSError):  # unless it is empty
                os.rmdir(group.path)
        _write_count(usage, used)
        return used

    def _room(self, used_bytes: int) -> int:
        disk = shutil.disk_usage(self.root)
        spare = disk.free - min(_SPARED_BYTES, int(_SPARED_SHARE * disk.total))
        return max(min(self.limit_bytes, used_bytes + spare), 0)

    def _groups(self, kind: Kind) -> list[os.DirEntry[str]]:
        """Nothing else is ever deleted, in case the folder was somebody's before."""
        return [entry for entry in _entries(f"{self.root}/{kind}") if _GROUP_NAME.fullmatch(entry.name)]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        if not os.path.isdir(self.root):
            Path(self.root).mkdir(0o700, exist_ok=True)
        usage = _open_private(f"{self.root}/usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # a forked child may have the descriptor too
            os.close(usage)


def open_disk_cache(folder: StateFolder, limit_bytes: int) -> DiskCache:
    """Also starts a thread that sweeps it for as long as the folder is open, whether or not a worker uses it."""
    cache, closed = DiskCache(str(folder.room(_ROOM)), limit_bytes), threading.Event()

    def keep_sweeping() -> None:
        while True:
            with contextlib.suppress(OSError):  # a worker says so if it cannot write
                cache.sweep()
            if closed.wait(SWEEP_INTERVAL_S):
                return

    if stop_earlier := _sweepers.get(folder):
        stop_earlier()
    _sweepers[folder] = weakref.finalize(folder, closed.set)
    threading.Thread(target=keep_sweeping, name="outlast-sweeper", daemon=True).start()
    return cache


def drop_blocks(folder: StateFolder, owner: str) -> None:
    """Deletes the blocks that prompts with this `cache_owner` wrote, under any model. Raises OSError if some remain.

    An empty file takes their folder's place for a while, so that a worker cannot add any that were on their way.
    """
    group = Path(DiskCache(str(folder.path / _ROOM), 0).group("blocks", owner))
    for _ in range(10):  # a worker may add a file in between
        if group.is_file():
            return
        shutil.rmtree(group, ignore_errors=True)
        with contextlib.suppress(OSError):
            for parent in (group.parent.parent, group.parent):
                parent.mkdir(0o700, exist_ok=True)
            group.touch(0o600, exist_ok=False)
    if group.is_dir():
        shutil.rmtree(group)


def touch(path: str, used_at_ns: int) -> bool:
    """Notes a file's use. Returns False if it is gone."""
    try:
        os.utime(path, ns=(used_at_ns, used_at_ns))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # a read-only disk, on which it is still of use
        pass
    return True


def discard(path: str) -> bool:
    """Deletes a file if it can. Returns whether it is gone."""
    try:
        Path(path).unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _group_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _entries(path: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except OSError:
        return []


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _write(fd: int, data: bytes | memoryview, *, is_direct: bool) -> None:
    written = 0
    if is_direct:
        with contextlib.suppress(OSError):  # not every file system can, and any other error comes again below
            machine.bypass_page_cache(fd, True)
            written = os.write(fd, data)
        machine.bypass_page_cache(fd, False)
    while written < len(data):
        written += os.write(fd, data[written:])


def _read_count(usage: int) -> int | None:
    return int(digits) if (digits := os.pread(usage, 20, 0)).isdigit() and len(digits) == 20 else None


def _write_count(usage: int, used_bytes: int) -> None:
    os.pwrite(usage, b"%020d" % used_bytes, 0)
