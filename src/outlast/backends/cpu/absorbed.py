"""Cuts latent attention's up projection into a matrix per head for keys, and one for values, as it is read."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats, Indices
from outlast.backends.weights import IntegerRows, Matrix, Quantized, Segment, Weight, WeightReader


class _Cut(NamedTuple):
    whole: Matrix
    rows: slice
    is_keys: bool


def _cuts(whole: Matrix) -> dict[Matrix, _Cut]:
    assert whole.absorbed
    [(name, outputs)], (heads, key_dim) = whole.parts, whole.absorbed
    cuts, size = {}, outputs // heads
    for head in range(heads):
        keys = Matrix(((f"{name}, keys of head {head}", whole.inputs),), key_dim)
        cuts[keys] = _Cut(whole, slice(head * size, head * size + key_dim), is_keys=True)
    for head in range(heads):
        values = Matrix(((f"{name}, values of head {head}", size - key_dim),), whole.inputs)
        cuts[values] = _Cut(whole, slice(head * size + key_dim, (head + 1) * size), is_keys=False)
    return cuts


def head_matrices(whole: Matrix) -> tuple[list[Matrix], list[Matrix]]:
    """Each head's matrix from a query to the latent space, and each head's from there to its values."""
    matrices = list(_cuts(whole))
    return matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]


class AbsorbingReader(WeightReader):
    """Reads `weights`, which are the given ones with each absorbed matrix replaced by its heads'.

    Values keep a checkpoint's integers. Keys are transposed, which cuts across its groups, so they are read as floats,
    unless the checkpoint has them transposed already.
    """

    def __init__(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        self._reader, self._cuts = reader, dict[Weight, _Cut]()
        self._whole = functools.lru_cache(1)(self._read_whole)
        self._stored: dict[Matrix, Matrix] = {}
        self.weights: list[Weight] = []
        for weight in weights:
            if not (isinstance(weight, Matrix) and weight.absorbed):
                self.weights.append(weight)
                continue
            self.weights += (cuts := _cuts(weight))
            if stored := reader.stored_heads(weight):
                self._stored.update(zip(cuts, stored, strict=True))
            else:
                self._cuts.update(cuts.items())

    def identity(self) -> bytes:
        return self._reader.identity()

    def segments(self, matrix: Matrix) -> list[Segment]:
        if not (cut := self._cuts.get(matrix)):
            return self._reader.segments(self._stored.get(matrix, matrix))
        return [Segment(matrix, 0, None if cut.is_keys else self._format_of(cut.whole))]

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        if not (cut := self._cuts.get(weight)):
            return self._reader.read(weight)
        rows = self._whole(cut.whole)[0][cut.rows]
        return iter([(0, np.ascontiguousarray(rows.T if cut.is_keys else rows))])

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        return self.read(matrix) if matrix in self._cuts else self._reader.read_stored(matrix)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        if not (cut := self._cuts.get(matrix)):
            return self._reader.read_integers(matrix)
        parts = self._whole(cut.whole)[1]
        return iter([(0, IntegerRows._make(None if part is None else part[cut.rows] for part in parts))])

    def input_order(self, matrix: Matrix) -> Indices:
        return self._reader.input_order(self._cuts[matrix].whole if matrix in self._cuts else matrix)

    def input_scales(self, matrix: Matrix) -> Floats:
        return self._reader.input_scales(matrix)

    def _format_of(self, whole: Matrix) -> Quantized | None:
        [segment] = self._reader.segments(whole)
        assert not segment.has_input_scales, "only int4 makes them, and it skips a delicate matrix"
        return segment.quantized

    def _read_whole(self, whole: Matrix) -> tuple[Floats, Sequence[NDArray[Any] | None]]:
        """The weights, and the fields of their `IntegerRows` if they are quantized."""
        if not (form := self._format_of(whole)):
            return np.concatenate([rows for _, rows in self._reader.read(whole)]), ()
        fields = zip(*(rows for _, rows in self._reader.read_integers(whole)), strict=True)
        integers = IntegerRows._make(None if parts[0] is None else np.concatenate(parts) for parts in fields)
        return integers.floats(form, self._reader.input_order(whole) if form.permuted else None), integers
