"""Descriptions of the parts of weights that one rank of a tensor-parallel group holds.

Every op looks its weights up by their hash, so the added fields are left out of it.
"""

import itertools
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.backends.weights import Matrix, Norm, Vector

Runs: TypeAlias = tuple[range, ...]
Places: TypeAlias = NDArray[np.int64]


def places_of(runs: Runs) -> Places:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs or (range(0),)])


def runs_of(places: Places) -> Runs:
    cuts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
    return tuple(range(places[start], places[end - 1] + 1) for start, end in itertools.pairwise(cuts) if start < end)


@dataclass(frozen=True, kw_only=True)
class VectorShard(Vector):
    whole: Vector = field(hash=False)
    places: Runs = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class MatrixShard(Matrix):
    whole: Matrix = field(hash=False)
    rows: Runs = field(hash=False)  # ascending
    columns: range = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class SummedShard(MatrixShard):
    """Row parallel: it has the columns for this rank's inputs, and the ranks' outputs are summed."""


@dataclass(frozen=True, kw_only=True)
class GatheredShard(MatrixShard):
    """In place of a `SummedShard` whose columns cannot be cut. It has some whole rows, so both sides are gathered."""

    given: range = field(hash=False)  # the inputs that this rank computes


@dataclass(frozen=True, kw_only=True)
class SpreadNorm(Norm):
    """An RMSNorm of whose columns several ranks hold equally many. The ranks are divided among `runs` such norms."""

    runs: int = 1
