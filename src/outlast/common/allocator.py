"""Makes glibc's allocator give memory back. It keeps what each thread has freed, so peaks would add up and stay."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def unmap_large_blocks() -> None:
    """From now on, in the whole process. Left alone, glibc raises this bound to the largest block that it has freed."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def release_free_memory() -> None:
    """For after work that has freed many small blocks."""
    if _glibc:
        _glibc.malloc_trim(0)
