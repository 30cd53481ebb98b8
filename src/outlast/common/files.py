"""File operations that the standard library lacks."""

import os
from pathlib import Path

from outlast.common import machine


def sync_folder(folder: Path) -> None:
    """Makes the folder's renames and deletions survive a crash of the machine."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        machine.sync(descriptor)
    finally:
        os.close(descriptor)
