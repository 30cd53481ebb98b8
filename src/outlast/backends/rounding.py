"""`quantization="int4"`: rounds a float checkpoint as it is read, so that backends see a quantized checkpoint.

Each column is first divided by its RMS, so that an outlier column does not set the scale of its whole group. Columns
that meet large activations are then enlarged. Neither needs calibration data.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from outlast import _native
from outlast.backends.batch import Floats
from outlast.backends.weights import IntegerRows, Matrix, Quantized, Segment, WeightReader
from outlast.common.sizes import ceil_div

_SAMPLED_SLICES = 8  # how many slices of a matrix are read to estimate its columns' RMS
_LARGEST_BOOST = 64  # by then a column has its group to itself


class Rounding(NamedTuple):
    bits: int  # 4, 5 or 6
    scales_columns: bool = True  # which an embedding cannot
    up: Matrix | None = None  # for an MLP's down projection: the matrix that makes its inputs
    alternates: bool = False  # `up` has its gates and values in turn, and not in two halves


def _norms(rows: Floats) -> Floats:
    norms: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


class Int4Reader:
    """Rounds the float parts of some matrices. `silent` reads the same checkpoint, but reports no progress."""

    def __init__(
        self, reader: WeightReader, silent: WeightReader, roundings: Mapping[Matrix, Rounding], device: _native.Device
    ) -> None:
        self._reader, self._silent, self._device = reader, silent, device
        self.identity, self.input_order = reader.identity, reader.input_order
        self.read, self.read_stored, self.stored_heads = reader.read, reader.read_stored, reader.stored_heads
        self._rounded = {
            segment.matrix: rounding
            for matrix, rounding in roundings.items()
            for segment in reader.segments(matrix)
            if not segment.quantized
        }
        self._ups = {rounding.up for rounding in roundings.values()}
        self._row_norms: dict[Matrix, Floats] = {}  # of up projections, until their down projection is read
        self._input_scales: dict[Matrix, Floats] = {}

    def segments(self, matrix: Matrix) -> list[Segment]:
        return list(map(self._as_rounded, self._reader.segments(matrix)))

    def _as_rounded(self, segment: Segment) -> Segment:
        if not (rounding := self._rounded.get(segment.matrix)):
            return segment
        quantized = Quantized(rounding.bits, _native.INT4_GROUP, scale="short")
        return segment._replace(quantized=quantized, has_input_scales=rounding.scales_columns)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        if not (rounding := self._rounded.get(matrix)):
            yield from self._reader.read_integers(matrix)
            return
        inverses = 1 / self.input_scales(matrix) if rounding.scales_columns else np.float32(1)
        norms = []
        for first_row, rows in self._reader.read(matrix):
            if matrix in self._ups:
                norms.append(_norms(rows))
            groups = len(rows), ceil_div(matrix.inputs, _native.INT4_GROUP)
            values, zeros, scales = np.empty(rows.shape, np.uint8), np.empty(groups, np.uint8), np.empty(groups, "f")
            self._device.round_rows(rows * inverses, rounding.bits, values, zeros, scales)
            yield first_row, IntegerRows(values, zeros, scales)
        if norms:
            self._row_norms[matrix] = np.concatenate(norms)

    def input_scales(self, matrix: Matrix) -> Floats:
        if matrix not in self._input_scales:
            # In a fused matrix the last part is v_proj or up_proj, whose errors cost the most.
            sizes = np.sqrt(self._column_squares(dataclasses.replace(matrix, parts=matrix.parts[-1:])))
            scales = np.maximum(sizes, 1 / 16)  # a column may be all zeros
            self._input_scales[matrix] = (scales / self._boosts(matrix)).astype(np.float32)
        return self._input_scales[matrix]

    def _boosts(self, down: Matrix) -> Floats:
        """How much more finely each column of a down projection must be rounded.

        A few neurons have massive activations, which multiply the errors of their columns. They show in the norms of
        their own weights.
        """
        _, _, up, alternates = self._rounded[down]
        if up is None or up not in self._rounded:
            return np.ones(down.inputs, np.float32)
        if (norms := self._row_norms.pop(up, None)) is None:
            norms = np.concatenate([_norms(rows) for _, rows in self._silent.read(up)])
        gains = norms.reshape(down.inputs, -1).prod(1) if alternates else norms.reshape(-1, down.inputs).prod(0)
        boosts: Floats = np.clip(gains / max(np.median(gains), 1e-30), 1, _LARGEST_BOOST)
        return boosts

    def _column_squares(self, matrix: Matrix) -> Floats:
        """Returns each column's mean square, after scaling each row to a mean square of 1."""
        total, count = np.zeros(matrix.inputs, np.float32), 0
        for _, rows in itertools.islice(self._silent.read(matrix), _SAMPLED_SLICES):
            squares = np.square(rows)
            total += np.einsum("ij,i->j", squares, 1 / np.maximum(squares.mean(1), 1e-30))
            count += len(rows)
        return total / np.float32(count)
