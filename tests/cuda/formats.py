"""A `WeightReader` whose modules each have their own format."""

import zlib

import numpy as np

from outlast.backends.weights import IntegerRows, Matrix, Segment
from tests.support.formats import random_matrix


class Formats:
    """`names` maps each module to the name of its format. The inputs of the `permuted` modules are shuffled."""

    def __init__(self, names, permuted=()):
        self._names, self._permuted, self._made = names, permuted, {}

    def _module(self, part, inputs):
        """Its format, its integers and its true weights."""
        module = part[0].removesuffix(".weight")
        if module not in self._made:
            quantized, rows, weights = random_matrix(self._names[module], part[1], inputs, zlib.crc32(module.encode()))
            if module in self._permuted:
                places = np.argsort(self.input_order(Matrix((part,), inputs)))
                rows, weights = rows._replace(values=rows.values[:, places]), weights[:, places]
            self._made[module] = quantized._replace(permuted=module in self._permuted), rows, weights
        return self._made[module]

    def floats(self, matrix):
        return np.concatenate([self._module(part, matrix.inputs)[2] for part in matrix.parts])

    def segments(self, matrix):
        starts = np.cumsum([0, *(outputs for _, outputs in matrix.parts)]).tolist()
        return [
            Segment(Matrix((part,), matrix.inputs), start, self._module(part, matrix.inputs)[0])
            for part, start in zip(matrix.parts, starts, strict=False)
        ]

    def input_order(self, matrix):
        return np.random.default_rng(list(matrix.parts[0][0].encode())).permutation(matrix.inputs).astype(np.int32)

    def read_integers(self, matrix):
        rows = self._module(*matrix.parts, matrix.inputs)[1]
        for start in range(0, matrix.outputs, 69):  # slices that cut through tiles
            yield start, IntegerRows(*(None if part is None else part[start : start + 69] for part in rows))
