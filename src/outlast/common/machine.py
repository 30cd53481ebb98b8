"""The cores and memory that this process may really use, under cgroup v1 or v2."""

import errno
import os
import sys
import tempfile
from pathlib import Path

import psutil

from outlast import _native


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


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores within the affinity mask and the CPU quota. Extra threads would only wait."""
    if sys.platform == "linux":
        cpus = root / "sys/devices/system/cpu"
        cores = len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for folder in _cgroups("cpu", root):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs that this thread may use, by NUMA node. Linux only."""
    allowed = os.sched_getaffinity(0)
    folders = sorted((root / "sys/devices/system/node").glob("node[0-9]*"))
    nodes = ({int(link.name[3:]) for link in folder.glob("cpu[0-9]*")} & allowed for folder in folders)
    return [cpus for cpus in nodes if cpus] or [allowed]


def available_memory_bytes(root: Path = Path("/")) -> int:
    """The memory that can still be allocated without swapping or an OOM kill. The page cache counts as free."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroups("memory", root):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _counts(folder / "memory.stat")
            files = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - int(used) + files)
    return max(available, 0)


def memory_file(name: str) -> int:
    """Opens an anonymous in-memory file, which is charged to the cgroup and needs no /dev/shm or writable folder."""
    if sys.platform == "linux":
        return _native.create_memory_file(f"outlast-{name}")
    with tempfile.TemporaryFile() as unlinked:
        return os.dup(unlinked.fileno())


def oom_kill_count(root: Path = Path("/")) -> int:
    """Counts the kernel's OOM kills in this cgroup or, failing that, on the machine."""
    names = ("memory.events", "memory.oom_control")
    sources = [folder / name for folder in _cgroups("memory", root) for name in names]
    for source in (*sources, root / "proc/vmstat"):
        if (count := _counts(source).get("oom_kill")) is not None:
            return count
    return 0


def is_out_of_memory(error: Exception) -> bool:
    """Recognizes an OOM, which PyTorch, the CUDA runtime and cuBLAS each word differently."""
    said = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED", "can't allocate memory"))
    return said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
