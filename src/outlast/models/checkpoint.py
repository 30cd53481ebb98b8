"""Reads safetensors files, a bounded slice at a time.

The library checks each file. The bytes are read here, because its NumPy reader has bfloat16 only through
ml_dtypes, whose import alone takes over a second.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from outlast.backends.weights import Weight
from outlast.common.errors import InvalidInputError

_SLICE_ELEMENTS = 1 << 20
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_DERIVED = "rotary_emb.inv_freq"  # saved by old versions of transformers; it follows from the config


def _read_header(path: str) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data starts."""
    try:
        with open(path, "rb") as file, safe_open(path, framework="numpy"):
            size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(size))
    except (SafetensorError, FileNotFoundError, PermissionError) as error:
        raise InvalidInputError(
            f"{path} cannot be read as safetensors ({error}). Download the model's files again.", "model"
        ) from None
    entries.pop("__metadata__", None)
    return entries, 8 + size


def index_tensors(paths: Iterable[str]) -> dict[str, str]:
    """Each tensor's name, with the file that holds it."""
    return {name: path for path in paths for name in _read_header(path)[0]}


def _to_floats(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == _STORED_AS["BF16"]:
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)


class Checkpoint:
    """A `WeightReader` that has accounted for every tensor, on the model's side and in the files."""

    def __init__(
        self, tensor_files: dict[str, str], weights: Sequence[Weight], on_progress: Callable[[], None]
    ) -> None:
        self._files, self._on_progress = tensor_files, on_progress
        self._header = functools.cache(_read_header)
        shapes = {name: shape for weight in weights for name, shape in weight.shapes().items()}
        present = {name for name in tensor_files if not name.endswith(_DERIVED)}
        for problem, names in (("lacks", shapes.keys() - present), ("has unexpected", present - shapes.keys())):
            if names:
                raise InvalidInputError(
                    f"The checkpoint does not match its config.json: it {problem} tensors "
                    f"({len(names)}, such as {min(names)}).",
                    "model",
                )
        for name, shape in shapes.items():
            entry = self._header(tensor_files[name])[0][name]
            if tuple(entry["shape"]) != shape or entry["dtype"] not in _STORED_AS:
                raise InvalidInputError(
                    f"The checkpoint's {name} is {entry['dtype']} {entry['shape']}, where its config.json calls "
                    f"for floats of shape {list(shape)}.",
                    "model",
                )

    def read(self, weight: Weight) -> Iterator[tuple[int, NDArray[np.float32]]]:
        first_row = 0
        for name, (rows, *row_shape) in weight.shapes().items():
            entries, data_start = self._header(self._files[name])
            width = math.prod(row_shape)
            step = max(1, _SLICE_ELEMENTS // width)
            with open(self._files[name], "rb") as file:
                file.seek(data_start + entries[name]["data_offsets"][0])
                for start in range(0, rows, step):
                    count = min(step, rows - start)
                    stored = np.fromfile(file, _STORED_AS[entries[name]["dtype"]], count * width)
                    yield first_row + start, _to_floats(stored).reshape(count, *row_shape)
                    self._on_progress()
            first_row += rows
