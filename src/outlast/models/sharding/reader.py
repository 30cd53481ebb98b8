"""Reads one rank's part of a checkpoint, and of a LoRA adapter."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats, Indices
from outlast.backends.shards import MatrixShard, Places, Runs, VectorShard, places_of
from outlast.backends.weights import SUPER_BLOCK, IntegerRows, LoraWeights, Matrix, Segment, Weight, WeightReader
from outlast.common.sizes import ceil_div
from outlast.models.decoder import Decoder
from outlast.models.loading.checkpoint import Checkpoint, located_parts
from outlast.models.sharding.cutter import overlap

_Slice = TypeVar("_Slice", NDArray[Any], IntegerRows)


def _sources(matrix: Matrix) -> Iterator[tuple[Matrix, Runs]]:
    """For each part of a matrix, or of a segment of one: the whole tensor, and which of its rows are held."""
    whole, rows = (matrix.whole, matrix.rows) if isinstance(matrix, MatrixShard) else (matrix, (range(matrix.outputs),))
    for name, first, size in located_parts(whole):
        if name in dict(matrix.parts):
            yield replace(whole, parts=((name, size),)), overlap(rows, first, first + size)


def _columns(matrix: Matrix) -> range:
    return matrix.columns if isinstance(matrix, MatrixShard) else range(matrix.inputs)


def _cut(values: NDArray[Any], rows: Places, columns: range, unit: int = 1) -> NDArray[Any]:
    """`values` has a column for each `unit` of the inputs."""
    return np.ascontiguousarray(values[rows, columns.start // unit : ceil_div(columns.stop, unit)])


class ShardReader(WeightReader):
    """Wraps the reader of the whole model. `on_progress` receives the fraction of the rank's weights read so far."""

    def __init__(self, whole: WeightReader, model: Decoder, on_progress: Callable[[float], None]) -> None:
        self._whole, self._on_progress = whole, on_progress
        self._size, self._size_read = sum(weight.size for weight in model.weights()), 0

    def identity(self) -> bytes:
        return self._whole.identity()

    def segments(self, matrix: Matrix) -> list[Segment]:
        if not isinstance(matrix, MatrixShard):
            return self._whole.segments(matrix)
        segments, first, sizes = [], 0, dict(matrix.parts)
        for whole, _, form, _ in self._whole.segments(matrix.whole):
            if parts := tuple((name, sizes[name]) for name, _ in whole.parts if name in sizes):
                own = form._replace(group=matrix.inputs) if form and form.group >= whole.inputs else form
                segments.append(Segment(replace(matrix, parts=parts), first, own))
                first += segments[-1].matrix.outputs
        return segments

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        if isinstance(weight, Matrix):
            return self._slices(weight, self._whole.read, _cut)
        self._count(weight.size)
        if not isinstance(weight, VectorShard):
            return self._whole.read(weight)
        values = np.concatenate([part for _, part in self._whole.read(weight.whole)])
        return iter([(0, values[places_of(weight.places)])])

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        return self._slices(matrix, self._whole.read_stored, _cut)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        form = self._whole.segments(next(_sources(matrix))[0])[0].quantized
        assert form
        units = 1, form.group, form.group, form.group, SUPER_BLOCK, SUPER_BLOCK

        def cut(integers: IntegerRows, rows: Places, columns: range) -> IntegerRows:
            pairs = zip(integers, units, strict=True)
            return IntegerRows._make(None if each is None else _cut(each, rows, columns, unit) for each, unit in pairs)

        return self._slices(matrix, self._whole.read_integers, cut)

    def input_order(self, matrix: Matrix) -> Indices:
        return self._whole.input_order(next(_sources(matrix))[0])

    def _slices(
        self,
        matrix: Matrix,
        read: Callable[[Matrix], Iterator[tuple[int, _Slice]]],
        cut: Callable[[_Slice, Places, range], _Slice],
    ) -> Iterator[tuple[int, _Slice]]:
        first = 0
        for source, rows in _sources(matrix):
            if isinstance(self._whole, Checkpoint):
                self._whole.wants_rows = functools.partial(overlap, rows)
            for start, values in read(source):
                count = len(values.values if isinstance(values, IntegerRows) else values)
                if len(own := places_of(overlap(rows, start, start + count))):
                    yield first, cut(values, own, _columns(matrix))
                    first += len(own)
                    self._count(len(own) * matrix.inputs)

    def _count(self, size: int) -> None:
        self._size_read += size
        self._on_progress(self._size_read / self._size)


def shard_adapter(terms: Sequence[LoraWeights], model: Decoder) -> list[LoraWeights]:
    """Cuts an adapter for the whole model as the rank's `model` is cut. An update is linear, so it is summed alike."""
    matrices = (weight for weight in model.weights() if isinstance(weight, Matrix))
    held, own = {each.whole if isinstance(each, MatrixShard) else each: each for each in matrices}, []
    for term in terms:
        matrix, first = held.get(term.matrix), term.first_output
        if not isinstance(matrix, MatrixShard):
            own += [term] if matrix else []
        elif not term.is_lookup and len(rows := places_of(overlap(matrix.rows, first, first + len(term.up)))):
            before = sum(map(len, overlap(matrix.rows, 0, first)))
            down = term.down[:, matrix.columns.start : matrix.columns.stop]
            own.append(LoraWeights(matrix, before, down, term.up[rows]))
    return own
