"""Reads a GGUF file's header: its metadata, and where its tensors are.

The gguf package is slow to import, and its reader takes many seconds on a large vocabulary and trusts every count.
So the header is parsed here.
"""

import math
import os
import struct
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.common.sizes import round_up
from outlast.models.loading.gguf.blocks import BLOCK_TYPES
from outlast.models.loading.tensor_files import FLOAT_TYPES, refuse_lfs_pointer

_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # GGML, GGMF and GGJT
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by value type
_STRING, _ARRAY = 8, 9
_MAX_AXES = 4
# Several times what any published model needs. They bound the time and memory that a damaged header can take.
_MAX_HEADER_BYTES, _MAX_ITEMS, _MAX_ENTRIES = 128 << 20, 1 << 22, 1 << 16
_CHUNK_BYTES = 1 << 20
_TYPE_NAMES = """
    F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL
    IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8
    IQ4_NL_8_8 MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3
"""
TENSOR_TYPES = dict(enumerate(_TYPE_NAMES.split()))
"""ggml's types by their codes, with those that it has dropped."""


class Header(NamedTuple):
    path: str
    metadata: dict[str, Any]  # an array of strings is a list, and one of numbers an ndarray
    tensors: dict[str, StoredTensor]  # with ggml's name for the type, and the shape in NumPy's order


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """Goes by the file's first bytes, since Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_header(path: str | os.PathLike[str]) -> Header:
    """Every tensor of the result has a known type and lies within the file."""
    try:
        with open(path, "rb") as file:
            return _Parser(os.fspath(path), file).header()
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror or error}.", "model") from None


def row_bytes(dtype: str, inputs: int) -> int:
    if dtype in BLOCK_TYPES:
        return inputs // BLOCK_TYPES[dtype].inputs * BLOCK_TYPES[dtype].size_bytes
    return inputs * (4 if dtype == "F32" else 2)


def size_bytes(tensor: StoredTensor) -> int:
    return row_bytes(tensor.dtype, math.prod(tensor.shape))


class _Parser:
    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path, self._file, self._file_bytes = path, file, os.fstat(file.fileno()).st_size
        self._data, self._at, self._strings_left = bytearray(file.read(_CHUNK_BYTES)), 0, _MAX_ITEMS

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._unpack("QQ")
        self._check_count(tensor_count, "tensors", 24, _MAX_ENTRIES)
        self._check_count(key_count, "metadata keys", 13, _MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._name()) in metadata:
                self._damaged(f"it has the key {key} twice")
            metadata[key] = self._value(key)
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
            self._damaged("general.alignment is not a power of two")
        return Header(self._path, metadata, self._located(entries, round_up(self._at, alignment)))

    def _check_version(self) -> None:
        refuse_lfs_pointer(self._path, bytes(self._data[:64]))
        if self._data.startswith(_OLDER_MAGICS):
            self._refuse("is in the GGML format, which GGUF replaced: get the model as a GGUF file")
        if not _MAGIC.startswith(self._data[:4]):
            self._refuse(f"is not a GGUF file, since it begins with {bytes(self._data[:8])!r}: download it again")
        _, version = self._unpack("II")
        if version in [each << 24 for each in _VERSIONS]:
            self._refuse("is a big-endian GGUF file: get the usual, little-endian one")
        if version not in _VERSIONS:
            self._refuse(f"has GGUF version {version}, and Outlast reads versions 2 and 3: get another file")

    def _value(self, key: str) -> Any:
        (kind,) = self._unpack("I")
        if kind == _STRING:
            return self._strings(1)[0]
        if kind in _NUMBERS:
            return self._unpack(_NUMBERS[kind])[0]
        if kind != _ARRAY:
            self._damaged(f"{key} has the unknown value type {kind}")
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            self._check_count(count, f"strings in {key}", 8, self._strings_left)
            self._strings_left -= count
            return self._strings(count)
        if kind not in _NUMBERS:
            self._damaged(f"{key} is an array of the value type {kind}")
        dtype = np.dtype(_NUMBERS[kind]).newbyteorder("<")
        self._check_count(count, f"numbers in {key}", dtype.itemsize, _MAX_ITEMS)
        return np.frombuffer(self._data, dtype, count, self._take(count * dtype.itemsize)).copy()

    def _strings(self, count: int) -> list[str]:
        """This loop takes nearly all of the time, so it keeps its place in local variables."""
        strings, data, at, size_at = [], self._data, self._at, struct.Struct("<Q").unpack_from
        end = len(data)
        for _ in range(count):
            if (start := at + 8) > end:
                end = self._load(start)
            if (at := start + size_at(data, at)[0]) > end:
                end = self._load(at)
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _name(self) -> str:
        """A key or a tensor's name, which is safe to put in a one-line message."""
        name = self._strings(1)[0]
        if not (0 < len(name) <= 256 and name.isprintable()):
            self._damaged(f"it has the name {name[:40]!r}")
        return name

    def _tensor_entry(self) -> tuple[str, int, str, tuple[int, ...]]:
        name, (axes,) = self._name(), self._unpack("I")
        if axes > _MAX_AXES:
            self._damaged(f"{name} has {axes:,} dimensions")
        *sizes, code, offset = self._unpack(f"{axes}QIQ")
        dtype = TENSOR_TYPES.get(code, f"the unknown type {code}")
        if dtype not in BLOCK_TYPES and dtype not in FLOAT_TYPES:
            self._refuse(f"stores {name} as {dtype}, which Outlast does not read: get another one, such as Q4_K_M")
        shape = tuple(reversed(sizes)) or (1,)
        if not all(shape) or (dtype in BLOCK_TYPES and shape[-1] % BLOCK_TYPES[dtype].inputs):
            self._damaged(f"{name} has the shape {list(shape)}, which {dtype} cannot store")
        return name, offset, dtype, shape

    def _located(self, entries: list[tuple[str, int, str, tuple[int, ...]]], start: int) -> dict[str, StoredTensor]:
        tensors, end = {}, 0
        for name, offset, dtype, shape in sorted(entries, key=lambda entry: entry[1]):
            if name in tensors:
                self._damaged(f"it has the tensor {name} twice")
            tensors[name] = tensor = StoredTensor(self._path, start + offset, dtype, shape)
            if tensor.offset < end:
                self._damaged(f"{name} overlaps the tensor before it")
            end = tensor.offset + size_bytes(tensor)
        self._check_size(end, "its tensors need")
        return tensors

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{fields}", self._data, self._take(struct.calcsize(f"<{fields}")))

    def _take(self, size: int) -> int:
        """Moves past `size` bytes, and returns where they begin."""
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            self._load(self._at)
        return start

    def _load(self, end: int) -> int:
        """Reads the file at least up to `end`, and returns how far it has been read."""
        self._check_size(end, "its header needs at least")
        if end > _MAX_HEADER_BYTES:
            self._damaged(f"its header claims over {_MAX_HEADER_BYTES >> 20} MiB")
        self._data += self._file.read(end - len(self._data) + _CHUNK_BYTES)
        if len(self._data) < end:
            raise OSError("it changed while it was read")
        return len(self._data)

    def _check_count(self, count: int, things: str, least_bytes: int, limit: int) -> None:
        self._check_size(self._at + count * least_bytes, f"the {count:,} {things} that its header claims need at least")
        if count > limit:
            self._damaged(f"its header claims {count:,} {things}")

    def _check_size(self, needed_bytes: int, subject: str) -> None:
        if needed_bytes > self._file_bytes:
            cause = f"it has {self._file_bytes:,} bytes, and {subject} {needed_bytes:,}"
            self._refuse(f"is cut short or damaged ({cause}): download it again")

    def _damaged(self, cause: str) -> NoReturn:
        self._refuse(f"is damaged ({cause}): download it again")

    def _refuse(self, problem: str) -> NoReturn:
        raise InvalidInputError(f"{self._path} {problem}.", "model")
