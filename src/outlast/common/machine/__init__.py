"""What differs between Linux and macOS. No other module asks which of them it runs on.

Both branches have the same names, and `mypy --platform darwin` checks the callers against the second.
"""

import errno
import sys

if sys.platform == "linux":
    from outlast.common.machine.linux import *  # noqa: F403
else:
    from outlast.common.machine.macos import *  # noqa: F403


def is_out_of_memory(error: Exception) -> bool:
    """Recognizes an OOM, which PyTorch, the CUDA runtime and cuBLAS each word differently."""
    said = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED", "can't allocate memory"))
    return said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
