"""Keeps Python's garbage collector out of the start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For imports and the like, whose objects all stay. The collector would go through them again and again."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # otherwise another thread's pause may have ended since, and nobody would undo this one
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
