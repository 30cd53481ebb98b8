"""`quantization="int4"`: a checkpoint's floats, read as if they had been saved in 4 bits.

Each column is first divided by its own size, so that a large one does not set the step of its whole group. That
needs no calibration text, and takes a third off the KL divergence.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.backends.batch import Floats, Indices
from outlast.backends.weights import IntegerRows, Matrix, Quantized, Segment, Weight, WeightReader
from outlast.common.sizes import ceil_div

_FOUR_BITS = Quantized(bits=4, group=_native.ROUNDED_GROUP, permuted=False)
_SAMPLED_SLICES = 8  # of a matrix, for the sizes of its columns


class RoundingReader:
    """Rounds what is still floats in `matrices`. `sampler` reads the same checkpoint, and reports no progress."""

    def __init__(
        self, reader: WeightReader, sampler: WeightReader, matrices: Iterable[Matrix], device: _native.Device
    ) -> None:
        self._reader, self._sampler, self._device = reader, sampler, device
        segments = (each for matrix in matrices if not matrix.is_delicate for each in reader.segments(matrix))
        self._rounded = {each.matrix for each in segments if not each.quantized}
        self._input_scales: dict[Matrix, Floats] = {}

    def identity(self) -> bytes:
        return self._reader.identity()

    def segments(self, matrix: Matrix) -> list[Segment]:
        return [
            each._replace(quantized=_FOUR_BITS, balanced=True) if each.matrix in self._rounded else each
            for each in self._reader.segments(matrix)
        ]

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        return self._reader.read(weight)

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        return self._reader.read_stored(matrix)

    def input_order(self, matrix: Matrix) -> Indices:
        return self._reader.input_order(matrix)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        if matrix not in self._rounded:
            yield from self._reader.read_integers(matrix)
            return
        inverses = 1 / self.input_scales(matrix)
        for first_row, rows in self._reader.read(matrix):
            groups = len(rows), ceil_div(matrix.inputs, _FOUR_BITS.group)
            integers = IntegerRows(np.empty(rows.shape, np.uint8), np.empty(groups, np.uint8), np.empty(groups, "f"))
            self._device.round_to_four_bits(rows * inverses, *integers)
            yield first_row, integers

    def input_scales(self, matrix: Matrix) -> Floats:
        if matrix not in self._input_scales:
            # Where parts share their inputs, the last is the values or the ungated half, whose errors cost the most.
            sizes = np.sqrt(self._column_squares(dataclasses.replace(matrix, parts=matrix.parts[-1:])))
            self._input_scales[matrix] = np.maximum(sizes, 1 / 16).astype(np.float32)  # a column may be all zeros
        return self._input_scales[matrix]

    def _column_squares(self, matrix: Matrix) -> Floats:
        """Their mean over rows that are each scaled to a mean of 1."""
        total, count = np.zeros(matrix.inputs, np.float32), 0
        for _, rows in itertools.islice(self._sampler.read(matrix), _SAMPLED_SLICES):
            squares = np.square(rows)
            total += np.einsum("ij,i->j", squares, 1 / np.maximum(squares.mean(1), 1e-30))
            count += len(rows)
        return total / np.float32(count)
