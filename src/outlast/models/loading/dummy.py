"""Random weights in a model's shapes, for `load_format="dummy"`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats, Indices
from outlast.backends.weights import E4M3, MXFP4, SUPER_BLOCK, IntegerRows, Matrix, Segment, Weight, WeightReader
from outlast.common.ipc.worker_config import ModelSource
from outlast.common.sizes import ceil_div
from outlast.models.config_check import refuse_unread_keys
from outlast.models.decoder import Decoder
from outlast.models.loading.checkpoint import Checkpoint
from outlast.models.loading.gguf.reader import GgufCheckpoint
from outlast.models.loading.quantized import format_name, stated_format
from outlast.models.loading.tensor_files import TensorReader

_SLICE_ELEMENTS = 1 << 21
_DEVIATION = 0.02


class DummyWeights(WeightReader):
    """A `WeightReader` with the same random values in every worker. They repeat, as billions would take minutes."""

    def __init__(
        self, source: ModelSource, model: Decoder, on_progress: Callable[[float], None], reader: TensorReader
    ) -> None:
        self._reader, self._quantized = reader, stated_format(source.config)
        self._packed = {matrix for matrix in model.layer_matrices() if not matrix.is_delicate}
        if self._quantized == MXFP4:
            self._packed -= set(model.dense_matrices())
        self._size, self._size_read = sum(weight.size for weight in model.weights()), 0
        self._on_progress, self._random = on_progress, np.random.default_rng(0)
        self._floats = _DEVIATION * self._random.standard_normal(2 * _SLICE_ELEMENTS, np.float32)
        self._bfloats = (self._floats.view(np.uint32) >> 16).astype(np.uint16)
        self._bytes = self._random.integers(1, 256, 2 * _SLICE_ELEMENTS, np.uint8)
        self._source, self._file = source, None
        if format_name(source.config) == "gguf":  # its formats are listed by tensor
            self._file = GgufCheckpoint(source, model, on_progress, reader)

    def identity(self) -> bytes:
        return self._reader.identity()

    def segments(self, matrix: Matrix) -> list[Segment]:
        if self._file and matrix.parts[0][0] in self._source.tensors:
            return self._file.segments(matrix)
        if not (self._quantized and matrix in self._packed):
            return [Segment(matrix, 0, None)]
        return [Segment(matrix, 0, self._quantized._replace(group=min(self._quantized.group, matrix.inputs)))]

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        if isinstance(weight, Matrix):
            return self._slices(weight, self._floats)
        is_gain = not weight.shapes() or weight.parts[0][0].endswith(("weight", "scale", "scalar"))
        return iter([(0, np.resize(self._floats, weight.size) + is_gain)])

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        return self._slices(matrix, self._bfloats)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        [(_, _, form, _)] = self.segments(matrix)
        assert form
        middle, has_factors = 2 ** (form.bits - 1), form.scale in ("integer", "fp8")
        step = 2.0 ** round(math.log2(2 * _DEVIATION / max(form.table or [middle])))  # every kind of scale can hold it
        mask = 0xF7 if form.table == E4M3 else 2**form.bits - 1  # which avoids FP8's NaN
        for start, values in self._slices(matrix, self._bytes):
            groups, blocks = ((len(values), ceil_div(matrix.inputs, size)) for size in (form.group, SUPER_BLOCK))
            scales, factors = np.full(groups, 1 if has_factors else step, np.float32), np.full(blocks, step, np.float32)
            rows = IntegerRows(values & mask, None, scales, scale_factors=factors if has_factors else None)
            if form.has_minimums:
                minimums, minimum_factors = (scales, -middle * factors) if has_factors else (-middle * scales, None)
                rows = rows._replace(minimums=minimums, minimum_factors=minimum_factors)
            yield start, rows

    def input_order(self, matrix: Matrix) -> Indices:
        return np.random.default_rng(0).permutation(matrix.inputs).astype(np.int32)

    def _slices(self, matrix: Matrix, pool: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
        step = max(_SLICE_ELEMENTS // matrix.inputs, 1)
        for start in range(0, matrix.outputs, step):
            shape = min(step, matrix.outputs - start), matrix.inputs
            values = pool[self._random.integers(_SLICE_ELEMENTS) :][: math.prod(shape)].reshape(shape)
            yield start, values
            self._size_read += values.size
            self._on_progress(self._size_read / self._size)


def reader_of(
    source: ModelSource, model: Decoder, on_progress: Callable[[float], None], reader: TensorReader | None = None
) -> WeightReader:
    if source.max_model_len is None:  # the engine's first look at the model, which a worker need not repeat
        refuse_unread_keys(source)
    kind = DummyWeights if source.is_dummy else GgufCheckpoint if format_name(source.config) == "gguf" else Checkpoint
    return kind(source, model, on_progress, reader or TensorReader())
