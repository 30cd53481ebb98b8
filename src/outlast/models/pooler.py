"""What follows the layers of a model that embeds or classifies: pooling over a text's tokens, and then a head."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import HeadActivation, HeadLayer, PoolingMode


@dataclass(frozen=True)
class Dense:
    matrix: Matrix
    activation: HeadActivation | None = None

    @classmethod
    def of(
        cls, module: str, outputs: int, inputs: int, activation: HeadActivation | None = None, *, bias: bool = True
    ) -> "Dense":
        return cls(replace(Matrix.of({module: outputs}, inputs, bias), is_delicate=True), activation)

    def __call__(self, ops: TowerOps[Array], x: Array) -> Array:
        out = ops.linear(x, self.matrix)
        match self.activation:
            case None:
                return out
            case "relu":
                return ops.clamp(out, 0, np.inf)
            case "tanh":
                ops.soft_cap(out, 1)
                return out
            case kind:
                return ops.activate(out, kind)


Head: TypeAlias = tuple[Dense | Norm, ...]


def head_of(layers: tuple[HeadLayer, ...], inputs: int) -> Head:
    head: list[Dense | Norm] = []
    for layer in layers:
        if (layer.inputs or layer.outputs) != inputs:
            taken = layer.inputs or layer.outputs
            raise InvalidInputError(f"{layer.module} takes {taken} inputs, and what precedes it has {inputs}.", "model")
        if layer.inputs:
            head.append(Dense.of(layer.module, layer.outputs, inputs, layer.activation, bias=layer.has_bias))
        else:
            head.append(Norm.layer(layer.module, inputs, 1e-5))
        inputs = layer.outputs
    return tuple(head)


@dataclass(frozen=True, kw_only=True)
class Pooler:
    modes: tuple[PoolingMode, ...]
    hidden_size: int
    head: Head = ()
    token_ids: tuple[int, ...] = ()  # if any, the outputs are these tokens' logits
    contrast: tuple[float, ...] = ()  # if any, the outputs are summed with these weights

    @property
    def size(self) -> int:
        """The width of the result."""
        widths = [layer.matrix.outputs for layer in self.head if isinstance(layer, Dense)]
        return 1 if self.contrast else len(self.token_ids) or [len(self.modes) * self.hidden_size, *widths][-1]

    @property
    def reads_all(self) -> bool:
        """Whether it needs more than the last token's hidden state."""
        return self.modes != ("lasttoken",)

    def project(self, ops: TowerOps[Array], pooled: Floats, lm_head: Matrix) -> Floats:
        """Runs the head on a row for each text."""
        if self.head:
            x = ops.array(pooled)
            for layer in self.head:
                x = layer(ops, x) if isinstance(layer, Dense) else ops.add_norm(x, None, layer)
            pooled = ops.values(x)
        if self.token_ids:
            pooled = _products(pooled, ops.values(ops.embed(lm_head, np.array(self.token_ids, np.int32))))
        return _products(pooled, np.array([self.contrast], np.float32)) if self.contrast else pooled


def _products(rows: Floats, weights: Floats) -> Floats:
    """rows @ weights.T, but not through BLAS, where a row's bits depend on how many there are."""
    products: Floats = (rows[:, None] * weights).sum(axis=2)
    return products


class Pool:
    """Pools one text's hidden states, which may come in chunks. Sums go row by row, so chunks cannot change a bit."""

    def __init__(self, modes: tuple[PoolingMode, ...]) -> None:
        self._modes = modes
        self._totals: dict[PoolingMode, NDArray[Any]] = {}
        self._count = self._positions = 0

    def add(self, rows: Floats, start: int) -> None:
        """`start` is the position of the first row."""
        end = start + len(rows)
        for mode in self._modes:
            terms = rows * np.arange(start + 1, end + 1, dtype=np.float32)[:, None] if mode == "weightedmean" else rows
            terms = np.vstack([self._totals[mode], terms]) if self._count else terms
            if mode in ("cls", "lasttoken"):
                self._totals[mode] = terms[0 if mode == "cls" else -1]
            else:
                self._totals[mode] = terms.max(axis=0) if mode == "max" else terms.sum(axis=0, dtype=np.float64)
        self._count += len(rows)
        self._positions += len(rows) * (start + 1 + end) // 2

    def result(self) -> Floats:
        divisors = {"mean": self._count, "mean_sqrt_len_tokens": self._count**0.5, "weightedmean": self._positions}
        return np.concatenate([self._totals[mode] / divisors.get(mode, 1) for mode in self._modes], dtype=np.float32)
