"""macOS's branch. `linux.py` says what each name is for, and this file says what a Mac does otherwise."""

import contextlib
import fcntl
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection

import psutil

from outlast.common.errors import InvalidInputError
from outlast.common.logs import gib, warn_once

assert sys.platform == "darwin", "Outlast runs on Linux and macOS."

HAS_HUGE_PAGES = False
HAS_TENSOR_PARALLELISM = False  # the ranks meet in a file that each must open anew, which `path_of` cannot offer
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)  # a Python built with an old SDK lacks it

_GRANTED_SHARE = 2 / 3  # of the memory. macOS advises its GPU's programs to use as much.
_PARENT_POLL_S = 1.0


# Cores


def allowed_cpus() -> set[int]:
    return set(range(os.cpu_count() or 1))


def bind_to_cpus(cpus: Collection[int]) -> None:
    warn_once("The list of CPUs only sets the number of threads: macOS binds no thread to a CPU.")


def usable_cores() -> int:
    """Leaves out the efficiency cores, since every operation would wait for the task that one of them holds."""
    facts = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    slow_levels = re.findall(r"^(hw\.perflevel\d+)\.name: Efficiency$", facts, re.MULTILINE)
    counts = dict(re.findall(r"^(\S+)\.physicalcpu: (\d+)$", facts, re.MULTILINE))
    return max(int(counts.get("hw", os.cpu_count() or 1)) - sum(int(counts[level]) for level in slow_levels), 1)


def numa_nodes() -> list[set[int]]:
    return [allowed_cpus()]


# Memory


def available_memory_bytes() -> int:
    """A Mac keeps little memory free, and makes room on demand by compressing that of idle programs."""
    memory = psutil.virtual_memory()
    return max(memory.available, int(_GRANTED_SHARE * memory.total))


def oom_kill_count() -> int:
    """No count is kept, so such a kill looks like any other."""
    return 0


def volunteer_for_oom_kill() -> None:
    """macOS picks the largest process, which is the worker."""


def limit_memory(size_bytes: int) -> None:
    """Sets no limit. macOS counts reserved addresses against it, and every process starts with far more of those."""


def unmap_large_blocks() -> None:
    """This malloc has no such threshold."""


def release_free_memory() -> None:
    """This malloc returns its free pages when memory is short."""


# Files


def memory_file(name: str) -> int:
    """An unlinked file in the page cache. What `shm_open` gives can be neither read, written nor sized twice here."""
    with tempfile.TemporaryFile(prefix=f"outlast-{name}") as unlinked:
        return os.dup(unlinked.fileno())


def resize_for_weights(fd: int, size_bytes: int) -> None:
    """Checks the disk first, since a write to a mapping has no way to report that it is full."""
    disk = os.fstatvfs(fd)
    if (free_bytes := disk.f_bavail * disk.f_frsize) < size_bytes:
        raise InvalidInputError(
            f"The packed weights take {gib(size_bytes)} in {tempfile.gettempdir()}, which has {gib(free_bytes)} free. "
            "Make room there, or set TMPDIR to a folder on another disk.",
            "model",
        )
    os.ftruncate(fd, size_bytes)


def seal(fd: int) -> None:
    """There are no seals, so only the read-only mapping protects the file."""


def path_of(fd: int) -> str:
    """Opening it only duplicates the descriptor, whose position is then shared."""
    return f"/dev/fd/{fd}"


def sync(fd: int) -> None:
    """`fsync` alone leaves the data in the drive's cache."""
    try:
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    except OSError:  # such as on a network drive
        os.fsync(fd)


def bypass_page_cache(fd: int, is_on: bool) -> None:
    fcntl.fcntl(fd, fcntl.F_NOCACHE, is_on)


def drop_from_page_cache(fd: int) -> None:
    """There is no such advice for what has been read."""


# Processes and devices


def die_with_parent(parent_pid: int) -> None:
    """No signal tells of the parent's death, so a thread looks for it."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_S)
        os._exit(0)

    threading.Thread(target=watch, name="outlast-parent-watch", daemon=True).start()


def claim(name: str) -> contextlib.AbstractContextManager[object]:
    """Locks a file in the temporary folder, which is this user's own."""
    holder = open(os.path.join(tempfile.gettempdir(), f"{name}.lock"), "ab")  # noqa: SIM115
    try:
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        holder.close()
        raise
    return holder


def nvidia_driver_release() -> str:
    return ""
