"""Finds tensors in safetensors files, and reads their bytes.

The safetensors library validates each file. The bytes are read here, because its NumPy reader has bfloat16 only
through ml_dtypes, whose import alone takes over a second.
"""

import json
import math
import os
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from outlast.backends.batch import Floats
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor

FLOAT_TYPES = ("BF16", "F16", "F32")
STRIDED = "strided"  # in place of the dtype, for a pickled tensor that is not contiguous and so cannot be read
HOW_TO_CONVERT = "load the model with transformers and call save_pretrained to convert it to safetensors"
_NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I8": "i1", "U8": "u1", "I32": "<i4", "I64": "<i8"}
_NUMPY_TYPES |= {"F8_E4M3": "u1", "F8_E8M0": "u1"}
_READ_BYTES = 1 << 30  # macOS refuses a read of 2 GiB
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: object, beginning: bytes) -> None:
    if beginning.startswith(_LFS_POINTER):
        raise InvalidInputError(
            f"{path} is a Git LFS pointer and not the file itself: run `git lfs pull` in its folder.", "model"
        )


def index_tensors(paths: Iterable[str]) -> dict[str, StoredTensor]:
    return {name: tensor for path in paths for name, tensor in _read_header(path).items()}


def _read_header(path: str) -> dict[str, StoredTensor]:
    try:
        with open(path, "rb") as file:
            refuse_lfs_pointer(path, file.peek())
            with safe_open(path, framework="numpy"):
                size = int.from_bytes(file.read(8), "little")
                entries = json.loads(file.read(size))
    except SafetensorError as error:
        raise InvalidInputError(f"{path} is cut short or damaged ({error}): download it again.", "model") from None
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror or error}.", "model") from None
    entries.pop("__metadata__", None)
    return {
        name: StoredTensor(path, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
    }


def unstacked(tensors: Mapping[str, StoredTensor], stacks: Container[str]) -> dict[str, StoredTensor]:
    """Replaces each tensor named in `stacks` with its slices: "name[0]", "name[1]" and so on."""
    result = {}
    for name, tensor in tensors.items():
        path, offset, dtype, shape = tensor.path, tensor.offset, tensor.dtype, tensor.shape
        if name not in stacks or not shape or dtype not in _NUMPY_TYPES or not math.prod(shape):
            result[name] = tensor
            continue
        stride = math.prod(shape[1:]) * np.dtype(_NUMPY_TYPES[dtype]).itemsize
        result |= {
            f"{name}[{at}]": StoredTensor(path, offset + at * stride, dtype, shape[1:]) for at in range(shape[0])
        }
    return result


def version_of(file: str | int) -> tuple[int, ...]:
    """The size, mtime and inode of a path or descriptor. Saving or touching the file changes them."""
    try:
        stat = os.stat(file)
    except OSError:
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ino


class TensorReader:
    """Reads tensors, and hashes the bytes as it goes. A path in `descriptors` is read through that descriptor."""

    def __init__(self, descriptors: Mapping[str, int] | None = None, config_digest: bytes = b"") -> None:
        self._descriptors, self._config_digest, self._hash = descriptors or {}, config_digest, xxhash.xxh3_128()

    def identity(self) -> bytes:
        """The configuration's digest, followed by a digest of all bytes read so far."""
        return self._config_digest + self._hash.digest()

    def stored(self, tensor: StoredTensor, first_row: int = 0, rows: int | None = None) -> NDArray[Any]:
        """Reads rows (by default all) in their stored dtype. bfloat16 and FP8 are returned as unsigned bits."""
        values = np.empty(tensor.shape if rows is None else (rows, *tensor.shape[1:]), _NUMPY_TYPES[tensor.dtype])
        data, source = values.reshape(-1).view(np.uint8).data, self._descriptors.get(tensor.path, tensor.path)
        start, done = tensor.offset + first_row * math.prod(tensor.shape[1:]) * values.itemsize, 0
        try:
            with open(source, "rb", buffering=0, closefd=source == tensor.path) as file:
                while done < len(data):  # never by the descriptor's position, which the ranks of a group share
                    if not (count := os.preadv(file.fileno(), [data[done : done + _READ_BYTES]], start + done)):
                        raise OSError("it is cut short")
                    done += count
        except OSError as error:
            raise InvalidInputError(
                f"{tensor.path} has changed or gone since it was opened ({error}).", "model"
            ) from None
        self._hash.update(data)
        return values

    def floats(self, tensor: StoredTensor, first_row: int = 0, rows: int | None = None) -> Floats:
        stored = self.stored(tensor, first_row, rows)
        if tensor.dtype == "BF16":
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)


def check_tensor(name: str, tensor: StoredTensor, types: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    if tensor.dtype == STRIDED:
        raise InvalidInputError(f"{name} is not contiguous in {tensor.path}: {HOW_TO_CONVERT}.", "model")
    if tensor.dtype not in types or tensor.shape not in shapes:
        raise InvalidInputError(
            f"The checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, where its config calls for "
            f"{'floats' if types[0] in FLOAT_TYPES else types[0]} of shape {list(shapes[0])}: "
            "take the config and the weights from the same model.",
            "model",
        )
