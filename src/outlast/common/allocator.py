"""Makes glibc's malloc return freed memory. By default each thread's arena keeps it, so peaks add up and stay."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def unmap_large_blocks() -> None:
    """Pins the process's mmap threshold. By default glibc raises it to the largest block freed so far."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def release_free_memory() -> None:
    """Returns free heap pages to the OS. Call it after freeing many small blocks."""
    if _glibc:
        _glibc.malloc_trim(0)
