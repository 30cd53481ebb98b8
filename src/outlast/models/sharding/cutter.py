"""Cuts single weights for one rank."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from outlast.backends.shards import GatheredShard, MatrixShard, Runs, SpreadNorm, SummedShard, VectorShard
from outlast.backends.weights import SUPER_BLOCK, Matrix, Norm, Segment, Vector
from outlast.common.sizes import ceil_div
from outlast.models.loading.checkpoint import located_parts

_FAST_WIDTH = 64  # a GPU's matmuls are fastest on multiples of this


class IndivisibleError(Exception):
    """The model cannot be split among this many ranks. The message is a clause that says why."""


def scaled(run: range, factor: int, offset: int = 0) -> range:
    return range(run.start * factor + offset, run.stop * factor + offset)


def overlap(runs: Runs, start: int, stop: int) -> Runs:
    """What the runs have between `start` and `stop`, counted from `start`."""
    return tuple(filter(None, (range(max(run.start, start) - start, min(run.stop, stop) - start) for run in runs)))


def vector_part(vector: Vector, places: Runs) -> Vector:
    return VectorShard(((vector.parts[0][0], sum(map(len, places))),), whole=vector, places=places)


def _fields(matrix: Matrix, rows: Runs, columns: range) -> dict[str, Any]:
    counts = ((name, sum(map(len, overlap(rows, first, first + size)))) for name, first, size in located_parts(matrix))
    own = {"parts": tuple(part for part in counts if part[1]), "inputs": len(columns)}
    bias = vector_part(matrix.bias, rows) if matrix.bias else None
    return vars(matrix) | own | {"bias": bias, "whole": matrix, "rows": rows, "columns": columns}


def some_outputs(matrix: Matrix, rows: Runs) -> Matrix:
    """Column parallel: the shard takes all the inputs."""
    return MatrixShard(**_fields(matrix, rows, range(matrix.inputs)))


@dataclass(frozen=True)
class Cutter:
    rank: int
    ranks: int
    segments: Callable[[Matrix], list[Segment]]  # the checkpoint's formats
    turn: int = 0  # moves the larger shares of an uneven split to other ranks, so that memory evens out over the layers

    def share(self, count: int, what: str) -> range:
        if count % self.ranks:
            raise IndivisibleError(f"the model has {count} {what}")
        return scaled(range(self.rank, self.rank + 1), count // self.ranks)

    def group_share(self, count: int, what: str) -> range:
        """For what several heads share. If there are fewer than ranks, each has several copies."""
        if self.ranks % count:
            return self.share(count, what)
        own = self.rank * count // self.ranks
        return range(own, own + 1)

    def neurons(self, downs: Sequence[Matrix]) -> range | None:
        """A share of these matrices' inputs that keeps their quantized groups whole, if each rank can have one."""
        count, unit = downs[0].inputs, self._column_unit(downs)
        if not unit or ceil_div(count, unit) < self.ranks:
            return None
        return self.uneven_share(count, unit)

    def uneven_share(self, count: int, unit: int = 1) -> range:
        if count < self.ranks:
            raise IndivisibleError(f"the model has a layer that is {count} wide")
        if count >= 4 * self.ranks * (fast := math.lcm(unit, _FAST_WIDTH)):
            unit = fast
        each, left = divmod(ceil_div(count, unit), self.ranks)
        sizes = (unit * (each + ((rank + self.turn * left) % self.ranks < left)) for rank in range(self.ranks))
        bounds = [0, *itertools.accumulate(sizes)]
        return range(bounds[self.rank], min(bounds[self.rank + 1], count))

    def summed(self, matrix: Matrix, inputs: range) -> Matrix:
        """Only the first rank adds the bias."""
        fields = _fields(matrix, (range(matrix.outputs),), inputs)
        fields["bias"] = None if self.rank else matrix.bias
        return SummedShard(**fields)

    def gathered(self, matrix: Matrix, inputs: range) -> Matrix:
        rows = self.uneven_share(matrix.outputs)
        return GatheredShard(**_fields(matrix, (rows,), range(matrix.inputs)), given=inputs)

    def after_heads(self, matrix: Matrix) -> Matrix:
        """An output projection, of whose inputs every rank has equally many."""
        inputs, unit = self.share(matrix.inputs, "channels"), self._column_unit([matrix])
        return self.summed(matrix, inputs) if unit and len(inputs) % unit == 0 else self.gathered(matrix, inputs)

    def norm(self, norm: Norm, columns: range) -> Norm:
        """A norm that spans several heads."""
        if norm.centered or norm.bias:
            raise IndivisibleError("the model has a LayerNorm across its heads")
        weight = vector_part(norm.weight, (columns,))
        if norm.groups % self.ranks:
            return SpreadNorm(weight, norm.eps, runs=norm.groups)
        return replace(norm, weight=weight, groups=norm.groups // self.ranks)

    def _column_unit(self, matrices: Iterable[Matrix]) -> int:
        """The inputs that share a scale, and so stay together. 0 if they are not adjacent."""
        units = {1}
        for matrix in matrices:
            for form in filter(None, (segment.quantized for segment in self.segments(matrix))):
                if form.permuted:
                    return 0
                units.add(form.group if form.group < matrix.inputs else 1)
                units.add(SUPER_BLOCK if form.scale in ("integer", "fp8") else 1)
        return math.lcm(*units)
