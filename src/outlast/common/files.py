"""File operations that the standard library lacks."""

import os
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """Makes the folder's renames and deletions survive a crash of the machine."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
