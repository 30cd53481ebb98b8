"""Shortens the import of transformers, which is the largest part of a start."""

import importlib
from pathlib import Path
from typing import Any


def import_transformers() -> Any:
    """Imports `transformers` and `transformers.models`, and returns the first.

    Each of the two reads the source of every model to list its names, for a quarter of a second. That scan is cached,
    but the first asks for the folder, and the second for a file in it. Here both ask for the folder.
    """
    transformers: Any = importlib.import_module("transformers")
    utils, folder = transformers.utils.import_utils, Path(transformers.__file__).parent / "models"
    if scan := getattr(utils, "create_import_structure_from_path", None):  # a later release may not have it
        utils.create_import_structure_from_path = lambda at: scan(folder if Path(at) == folder / "__init__.py" else at)
        try:
            importlib.import_module("transformers.models")
        finally:
            utils.create_import_structure_from_path = scan
    return transformers
