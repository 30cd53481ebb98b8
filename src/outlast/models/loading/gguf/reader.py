"""Reads a model's weights from GGUF files, a bounded slice at a time, and undoes what the converter did to them."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from outlast.backends.batch import Floats, Indices
from outlast.backends.weights import IntegerRows, Matrix, Quantized, Segment, Vector, Weight, WeightReader
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import Conversion, ModelSource, StoredTensor, Swap
from outlast.common.sizes import ceil_div, round_up
from outlast.models.decoder import Decoder
from outlast.models.loading.checkpoint import located_parts
from outlast.models.loading.gguf.blocks import BLOCK_TYPES, Bytes
from outlast.models.loading.gguf.header import row_bytes
from outlast.models.loading.tensor_files import TensorReader

_SLICE_ELEMENTS, _STORED_SLICE_ELEMENTS = 1 << 19, 1 << 22
_SLICE_ROWS = 128  # a multiple of this is whole panels for several threads, and usually whole heads
_NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_UNCONVERTED = Conversion()


class GgufCheckpoint(WeightReader):
    """A `WeightReader` for the tensors of `describe_gguf`, which refuses missing, unexpected and misshapen ones.

    The file has every matrix as [outputs, inputs], including those that transformers stores transposed.
    `on_progress` receives the fraction of the weights read so far.
    """

    def __init__(
        self, source: ModelSource, model: Decoder, on_progress: Callable[[float], None], reader: TensorReader
    ) -> None:
        self._reader, self._tensors, weights = reader, dict(source.tensors), model.weights()
        self._on_progress, self._size, self._size_read = on_progress, sum(weight.size for weight in weights), 0
        shapes = {name: shape for weight in weights for name, shape in _shapes(weight).items()}
        unused = re.compile("|".join(model.unused_tensors) or "^$")
        unexpected = {name for name in self._tensors.keys() - shapes.keys() if not unused.search(name)}
        for problem, names in (("lacks", shapes.keys() - self._tensors.keys()), ("has unexpected", unexpected)):
            if names:
                self._refuse(min(names), f"it {problem} tensors ({len(names)}, such as {min(names)})")
        for name, shape in shapes.items():
            if _flattened(stored := self._tensors[name].shape) != _flattened(shape):
                self._refuse(name, f"{name} has the shape {list(stored)} instead of {list(shape)}")

    def identity(self) -> bytes:
        return self._reader.identity()

    def segments(self, matrix: Matrix) -> list[Segment]:
        segments: list[Segment] = []
        for name, start, outputs in located_parts(matrix):
            quantized = _format_of(self._tensors[name], matrix.inputs)
            parts: tuple[tuple[str, int], ...] = ((name, outputs),)
            if segments and segments[-1].quantized == quantized and not (quantized and quantized.permuted):
                before, start, *_ = segments.pop()
                parts = before.parts + parts
            segments.append(Segment(dataclasses.replace(matrix, parts=parts), start, quantized))
        return segments

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        if isinstance(weight, Matrix):
            return ((start, _widened(rows)) for start, rows in self._float_slices(weight, _SLICE_ELEMENTS))
        return self._vector_parts(weight)

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        return self._float_slices(matrix, _STORED_SLICE_ELEMENTS)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        for name, first_row, rows in located_parts(matrix):
            tensor = self._tensors[name]
            kind, conversion = BLOCK_TYPES[tensor.dtype], tensor.conversion or _UNCONVERTED
            for start, data in self._stored_slices(tensor, rows, matrix.inputs, _SLICE_ELEMENTS):
                if (swap := conversion.columns) and not _cuts_blocks(tensor):
                    data = _swapped(data, replace(swap, run=row_bytes(tensor.dtype, swap.run)))
                integers = kind.unpack(data)
                if _cuts_blocks(tensor):
                    integers = integers._replace(values=_swapped(integers.values, swap))
                if integers.scale_factors is not None and conversion.scale != 1:
                    integers = integers._replace(scale_factors=integers.scale_factors * np.float32(conversion.scale))
                yield first_row + start, integers
                self._count(integers.values.size)

    def input_order(self, matrix: Matrix) -> Indices:
        conversion = self._tensors[matrix.parts[0][0]].conversion or _UNCONVERTED
        return np.argsort(_swapped(np.arange(matrix.inputs), conversion.columns)).astype(np.int32)

    def stored_heads(self, matrix: Matrix) -> list[Matrix]:
        [(name, _)] = matrix.parts
        pieces = (self._tensors[name].conversion or _UNCONVERTED).pieces
        keys = [StoredTensor(each.path, each.offset, each.dtype, each.shape[::-1]) for each in pieces[::2]]
        heads = {f"{name}[{at}]": head for at, head in enumerate((*keys, *pieces[1::2]))}
        self._tensors |= heads
        return [Matrix(((part, head.shape[0]),), head.shape[1]) for part, head in heads.items()]

    def _vector_parts(self, vector: Vector) -> Iterator[tuple[int, Floats]]:
        for name, start, size in located_parts(vector):
            values, conversion = np.zeros(size, np.float32), _UNCONVERTED
            if name:
                conversion = self._tensors[name].conversion or _UNCONVERTED
                values = self._whole(self._tensors[name]).reshape(vector.shape or size).T.ravel()
            if conversion.is_negative_exp:
                with np.errstate(all="ignore"):  # a damaged value becomes NaN, and fails the start
                    values = np.log(-values)
            yield start, (values + np.float32(vector.plus - conversion.added)) * np.float32(vector.times)
            self._count(size)

    def _float_slices(self, matrix: Matrix, slice_elements: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Floats keep their stored dtype, and integers are dequantized."""
        for name, first_row, rows in located_parts(matrix):
            tensor = self._tensors[name]
            if not _has_whole_rows(tensor, matrix.inputs):
                yield first_row, self._whole(tensor).reshape(rows, matrix.inputs)
                self._count(rows * matrix.inputs)
                continue
            conversion = tensor.conversion or _UNCONVERTED
            for start, data in self._stored_slices(tensor, rows, matrix.inputs, slice_elements):
                yield first_row + start, _swapped(_decoded(data, tensor.dtype, conversion.scale), conversion.columns)
                self._count(len(data) * matrix.inputs)

    def _whole(self, tensor: StoredTensor) -> Floats:
        """All of a small tensor at once, as [rows, the rest]."""
        conversion, parts = tensor.conversion or _UNCONVERTED, []
        for piece in conversion.pieces or (tensor,):
            values = _decoded(self._bytes(piece, 0, 1, math.prod(piece.shape)), piece.dtype, conversion.scale)
            if conversion.pieces and piece.conversion:  # read as one row, it is transposed by a swap of columns
                values = _swapped(values, piece.conversion.columns)
            rows = piece.shape[0] if conversion.pieces else _flattened(piece.shape)[0]
            parts.append(_widened(values).reshape(rows, -1))
        return _swapped(_swapped(np.concatenate(parts).T, conversion.rows).T, conversion.columns)

    def _stored_slices(
        self, tensor: StoredTensor, rows: int, inputs: int, slice_elements: int
    ) -> Iterator[tuple[int, Bytes]]:
        """The bytes of a matrix's rows, with the rows in the model's order."""
        conversion, step = tensor.conversion or _UNCONVERTED, round_up(ceil_div(slice_elements, inputs), _SLICE_ROWS)
        if not (conversion.rows or conversion.pieces):
            for start in range(0, rows, step):
                yield start, self._bytes(tensor, start, min(step, rows - start), inputs)
            return
        pieces, order = conversion.pieces or (tensor,), _swapped(np.arange(rows), conversion.rows)
        for start in range(0, rows, step):
            ascending, places = np.unique(order[start : start + step], return_inverse=True)
            piece_of, row_of = np.divmod(ascending, rows // len(pieces))
            gaps = np.flatnonzero((np.diff(row_of) != 1) | (np.diff(piece_of) != 0)) + 1
            runs = itertools.pairwise([0, *gaps.tolist(), len(ascending)])
            data = [self._bytes(pieces[piece_of[at]], int(row_of[at]), end - at, inputs) for at, end in runs]
            yield start, np.concatenate(data)[places]

    def _bytes(self, tensor: StoredTensor, first_row: int, rows: int, inputs: int) -> Bytes:
        shape = first_row + rows, row_bytes(tensor.dtype, inputs)
        return self._reader.stored(StoredTensor(tensor.path, tensor.offset, "U8", shape), first_row, rows)

    def _count(self, size: int) -> None:
        self._size_read += size
        self._on_progress(self._size_read / self._size)

    def _refuse(self, name: str, cause: str) -> NoReturn:
        where = self._tensors[name].path if name in self._tensors else "The GGUF model"
        raise InvalidInputError(f"{where} does not match its metadata, since {cause}: download it again.", "model")


def _shapes(weight: Weight) -> dict[str, tuple[int, ...]]:
    if isinstance(weight, Matrix):
        return {name: (outputs, weight.inputs) for name, outputs in weight.parts}
    return weight.shapes()


def _flattened(shape: tuple[int, ...]) -> tuple[int, int]:
    """The first axis and the size of the rest. llama.cpp's tools drop axes of length 1."""
    first, *rest = [size for size in shape if size > 1] or [1]
    return first, math.prod(rest)


def _has_whole_rows(tensor: StoredTensor, inputs: int) -> bool:
    """Whether the file has each of the matrix's rows in one place, and all of them in one type."""
    if tensor.conversion and (pieces := tensor.conversion.pieces):
        return all(
            piece.dtype == tensor.dtype and piece.shape[-1] == inputs and not piece.conversion for piece in pieces
        )
    return tensor.dtype not in BLOCK_TYPES or inputs % BLOCK_TYPES[tensor.dtype].inputs == 0


def _cuts_blocks(tensor: StoredTensor) -> bool:
    """Whether restoring the order of a quantized tensor's columns takes its blocks apart."""
    swap = tensor.conversion and tensor.conversion.columns
    return bool(swap and swap.run % BLOCK_TYPES[tensor.dtype].inputs)


def _format_of(tensor: StoredTensor, inputs: int) -> Quantized | None:
    if tensor.dtype not in BLOCK_TYPES or not _has_whole_rows(tensor, inputs):
        return None
    return BLOCK_TYPES[tensor.dtype].quantized._replace(permuted=_cuts_blocks(tensor))


def _swapped(values: NDArray[Any], swap: Swap | None) -> NDArray[Any]:
    """Reorders the last axis."""
    if not swap:
        return values
    outer, (kept, moved) = values.shape[:-1], np.split(values, [swap.start], -1)
    moved = moved.reshape(*outer, -1, swap.first, swap.second, swap.run).swapaxes(-3, -2).reshape(*outer, -1)
    return np.concatenate([kept, moved], -1)


def _decoded(data: Bytes, dtype: str, scale: float) -> NDArray[Any]:
    """Rows as floats. bfloat16 comes as uint16 bits."""
    if dtype not in BLOCK_TYPES:
        return data.view(_NUMPY_TYPES[dtype])
    return BLOCK_TYPES[dtype].unpack(data).floats(BLOCK_TYPES[dtype].quantized) * np.float32(scale)


def _widened(values: NDArray[Any]) -> Floats:
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return np.ascontiguousarray(values, np.float32)
