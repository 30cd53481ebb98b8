"""A program that prints where the tensors lie in the PyTorch pickles that it is given, or why they cannot be used.

Both of PyTorch's formats keep each storage as plain bytes. So `torch.load` only unpickles here, and reads no weights.
"""

import io
import os
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np
import torch

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.models.loading.tensor_files import HOW_TO_CONVERT, STRIDED

_Offsets: TypeAlias = dict[int, int]  # from a storage's address in memory to its offset in the file

_OLDEST_TORCH = "2.6"  # before it, a pickle could run code in spite of weights_only (CVE-2025-32434)
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field that follow it
_SIZE_BYTES = 8  # before each storage in the legacy format
_DTYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}


def _refusal(path: str, why: str) -> InvalidInputError:
    return InvalidInputError(f"{path} {why}.", "model")


def _load_zip(path: str) -> tuple[Any, _Offsets]:
    """Maps the file, so that the storages are as far apart in memory as their records are in the file."""
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        sizes = {}  # of the storages' records, by offset
        for record in archive.infolist():
            if record.compress_type != zipfile.ZIP_STORED:
                raise _refusal(path, f"has been compressed since PyTorch saved it: {HOW_TO_CONVERT}")
            name = record.filename.partition("/")[2]
            if name == "byteorder" and archive.open(record).read(8) != b"little":
                raise _refusal(path, f"is big-endian: {HOW_TO_CONVERT}")
            if name.startswith("data/") and record.file_size:
                file.seek(record.header_offset)
                lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
                sizes[file.tell() + sum(lengths)] = record.file_size
    storages: dict[int, int] = {}

    def note(storage: Any, location: str) -> Any:
        if storage.nbytes():
            storages[storage.data_ptr()] = storage.nbytes()
        return storage

    loaded = torch.load(path, map_location=note, weights_only=True, mmap=True)
    base = min(storages, default=0) - min(sizes, default=0)
    if {address - base: size for address, size in storages.items()} != sizes:
        raise ValueError("its records do not match its tensors")
    return loaded, {address: address - base for address in storages}


class _SkippingFile(io.IOBase):
    """A file that notes which address each storage would be read to, and skips its bytes."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self.offsets: _Offsets = {}

    def read(self, size: int = -1) -> bytes:
        return self._file.read(min(size, self._size))

    def readline(self, size: int | None = -1) -> bytes:
        if not (line := self._file.readline(size)).endswith(b"\n"):
            raise EOFError  # or half of a class's name would be refused as an unknown class
        return line

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:
        self.offsets[np.frombuffer(buffer, np.uint8).ctypes.data] = self.tell()
        if len(buffer) <= _SIZE_BYTES:
            return self._file.readinto(buffer)
        count = min(len(buffer), self._size - self.tell())
        self.seek(count, os.SEEK_CUR)
        return count


def _load(path: str) -> tuple[Any, _Offsets]:
    with open(path, "rb") as file:
        if file.peek().startswith(_ZIP_MAGIC):
            return _load_zip(path)
        legacy: Any = _SkippingFile(file)  # as saved before PyTorch 1.6
        return torch.load(legacy, map_location="cpu", weights_only=True), legacy.offsets


def _locate(path: str, name: str, tensor: torch.Tensor, offsets: _Offsets) -> StoredTensor:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_neg():
        raise _refusal(path, f"does not hold the plain values of {name}: {HOW_TO_CONVERT}")
    dtype = _DTYPES.get(tensor.dtype, str(tensor.dtype)) if tensor.is_contiguous() else STRIDED
    storage = tensor.untyped_storage()
    start = int(tensor.storage_offset()) * tensor.element_size()
    if tensor.numel() and storage.data_ptr() not in offsets:
        raise ValueError(f"the values of {name} are missing")
    return StoredTensor(path, offsets.get(storage.data_ptr(), 0) + start, dtype, tuple(tensor.shape))


def _index(path: str) -> dict[str, StoredTensor]:
    try:
        loaded, offsets = _load(path)
        entries = loaded.items() if isinstance(loaded, Mapping) else ()
        tensors = {str(name): each for name, each in entries if isinstance(each, torch.Tensor)}
        if not tensors:
            raise _refusal(path, "is not a state dict, which maps names to tensors: save `model.state_dict()` instead")
        return {name: _locate(path, name, tensor, offsets) for name, tensor in tensors.items()}
    except InvalidInputError:
        raise
    except Exception as error:  # unpickling can raise anything
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL ([\w.]+)", str(error))):
            why = f"holds {named[1]}, which could run code when loaded: use a checkpoint in safetensors"
            raise _refusal(path, why) from None
        # The errors of weights_only begin with advice to turn it off, and have the cause as their context.
        cause = error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        summary = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
        if summary.startswith("Unsupported"):
            why = f"is not a pickle that PyTorch can load safely ({summary}): use a checkpoint in safetensors"
            raise _refusal(path, why) from None
        raise _refusal(path, f"is cut short or damaged ({summary}): download it again") from None


def _answer(paths: list[str]) -> dict[str, StoredTensor] | str:
    if torch.__version__ < _OLDEST_TORCH:
        return f"{paths[0]} is a pickle, which PyTorch loads safely only from {_OLDEST_TORCH} on: upgrade PyTorch."
    try:
        return {name: tensor for path in paths for name, tensor in _index(path).items()}
    except InvalidInputError as error:
        return str(error)


if __name__ == "__main__":
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(_answer(sys.argv[1:])))
