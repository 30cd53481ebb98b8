"""`quantization="int4"`: quantizes a float checkpoint as it is read, so that backends see a 4-bit checkpoint.

Each column is first divided by its RMS, so that an outlier column does not set the scale of its whole group. That
needs no calibration data, and takes a third off the KL divergence.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from outlast import _native
from outlast.backends.batch import Floats
from outlast.backends.weights import IntegerRows, Matrix, Quantized, Segment, WeightReader
from outlast.common.sizes import ceil_div

_FOUR_BITS = Quantized(bits=4, group=_native.INT4_GROUP, permuted=False)
_SAMPLED_SLICES = 8  # how many slices of a matrix are read to estimate its columns' RMS


class Int4Reader:
    """Rounds the float parts of `matrices` to 4 bits. `silent` reads the same checkpoint, but reports no progress."""

    def __init__(
        self, reader: WeightReader, silent: WeightReader, matrices: Iterable[Matrix], device: _native.Device
    ) -> None:
        self._reader, self._silent, self._device = reader, silent, device
        self.identity, self.input_order = reader.identity, reader.input_order
        self.read, self.read_stored = reader.read, reader.read_stored
        segments = (each for matrix in matrices if not matrix.is_delicate for each in reader.segments(matrix))
        self._rounded = {each.matrix for each in segments if not each.quantized}
        self._input_scales: dict[Matrix, Floats] = {}

    def segments(self, matrix: Matrix) -> list[Segment]:
        return [
            each._replace(quantized=_FOUR_BITS, has_input_scales=True) if each.matrix in self._rounded else each
            for each in self._reader.segments(matrix)
        ]

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        if matrix not in self._rounded:
            yield from self._reader.read_integers(matrix)
            return
        inverses = 1 / self.input_scales(matrix)
        for first_row, rows in self._reader.read(matrix):
            groups = len(rows), ceil_div(matrix.inputs, _FOUR_BITS.group)
            values, zeros, scales = np.empty(rows.shape, np.uint8), np.empty(groups, np.uint8), np.empty(groups, "f")
            self._device.quantize_int4(rows * inverses, values, zeros, scales)
            yield first_row, IntegerRows(values, zeros, scales)

    def input_scales(self, matrix: Matrix) -> Floats:
        if matrix not in self._input_scales:
            # In a fused matrix the last part is v_proj or up_proj, whose errors cost the most.
            sizes = np.sqrt(self._column_squares(dataclasses.replace(matrix, parts=matrix.parts[-1:])))
            self._input_scales[matrix] = np.maximum(sizes, 1 / 16).astype(np.float32)  # a column may be all zeros
        return self._input_scales[matrix]

    def _column_squares(self, matrix: Matrix) -> Floats:
        """Returns each column's mean square, after scaling each row to a mean square of 1."""
        total, count = np.zeros(matrix.inputs, np.float32), 0
        for _, rows in itertools.islice(self._silent.read(matrix), _SAMPLED_SLICES):
            squares = np.square(rows)
            total += np.einsum("ij,i->j", squares, 1 / np.maximum(squares.mean(1), 1e-30))
            count += len(rows)
        return total / np.float32(count)
