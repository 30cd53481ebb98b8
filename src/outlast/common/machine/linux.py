"""Linux's branch: cgroups (v1 and v2), affinity, memfd, /proc and glibc's allocator."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import socket
import sys
from collections.abc import Collection
from pathlib import Path

from outlast import _native

assert sys.platform == "linux"  # so that mypy skips this file for other systems

HAS_HUGE_PAGES = True
HAS_TENSOR_PARALLELISM = True
NO_SIGPIPE = socket.MSG_NOSIGNAL

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _counts(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(path).splitlines())}


def _cgroups(controller: str, root: Path) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, innermost first. A container may have only the last."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            inner = Path(path.lstrip("/"))
            folders += [mount / part for part in (inner, *inner.parents)]
    return folders


# Cores


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0)


def bind_to_cpus(cpus: Collection[int]) -> None:
    """Binds this thread, and those that it starts later."""
    os.sched_setaffinity(0, cpus)


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores within the affinity mask and the CPU quota. Extra threads would only wait."""
    cpus = root / "sys/devices/system/cpu"
    cores = len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed_cpus()})
    for folder in _cgroups("cpu", root):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs that this thread may use, by NUMA node."""
    allowed = allowed_cpus()
    folders = sorted((root / "sys/devices/system/node").glob("node[0-9]*"))
    nodes = ({int(link.name[3:]) for link in folder.glob("cpu[0-9]*")} & allowed for folder in folders)
    return [cpus for cpus in nodes if cpus] or [allowed]


# Memory


def available_memory_bytes(root: Path = Path("/")) -> int:
    """The memory that can still be allocated without swapping or an OOM kill. The page cache counts as free."""
    import psutil  # which most workers never need

    available: int = psutil.virtual_memory().available
    for folder in _cgroups("memory", root):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _counts(folder / "memory.stat")
            files = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - int(used) + files)
    return max(available, 0)


def oom_kill_count(root: Path = Path("/")) -> int:
    """Counts the kernel's OOM kills in this cgroup or, failing that, on the machine."""
    names = ("memory.events", "memory.oom_control")
    sources = [folder / name for folder in _cgroups("memory", root) for name in names]
    for source in (*sources, root / "proc/vmstat"):
        if (count := _counts(source).get("oom_kill")) is not None:
            return count
    return 0


def volunteer_for_oom_kill() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def limit_memory(size_bytes: int) -> None:
    """Makes this process's allocations fail past that size."""
    resource.setrlimit(resource.RLIMIT_DATA, (size_bytes, size_bytes))


def unmap_large_blocks() -> None:
    """Pins malloc's mmap threshold. By default glibc raises it to the largest block freed, so peaks add up and stay."""
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def release_free_memory() -> None:
    """Returns free heap pages to the OS. Call it after freeing many small blocks."""
    if _IS_GLIBC:
        _libc.malloc_trim(0)


# Files


def memory_file(name: str) -> int:
    """Opens an anonymous in-memory file, which is charged to the cgroup and needs no /dev/shm or writable folder."""
    return _native.create_memory_file(f"outlast-{name}")


def resize_for_weights(fd: int, size_bytes: int) -> None:
    """Gives a memory file the size that is about to be filled."""
    os.ftruncate(fd, size_bytes)


def seal(fd: int) -> None:
    """Forbids any later change to a memory file."""
    _native.seal_memory_file(fd)


def path_of(fd: int) -> str:
    """A path that opens the descriptor's file anew."""
    return f"/proc/self/fd/{fd}"


def sync(fd: int) -> None:
    """Returns once what was written would survive a loss of power."""
    os.fsync(fd)


def bypass_page_cache(fd: int, is_on: bool) -> None:
    """While this is on, writes must be whole pages of memory. Raises OSError if the file system cannot do it."""
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if is_on else 0)


def drop_from_page_cache(fd: int) -> None:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


# Processes and devices


def die_with_parent(parent_pid: int) -> None:
    """Ends this process when its parent's thread ends, however that happens."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(0)


def claim(name: str) -> contextlib.AbstractContextManager[object]:
    """Holds a name on this machine until the context or the process ends. Raises OSError if it is taken."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0{name}")
    except OSError:
        holder.close()
        raise
    return holder


def nvidia_driver_release() -> str:
    """Empty where the driver does not say, as under WSL2."""
    return _read(Path("/sys/module/nvidia/version"))
