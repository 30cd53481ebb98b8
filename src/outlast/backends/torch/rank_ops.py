"""The ops of one rank in a tensor-parallel group: a backend's own, with collectives where the shards meet."""

from typing import Any

import torch
from torch import Tensor

from outlast.backends.batch import Batch, CacheLayer, Floats, Indices
from outlast.backends.protocol import Experts, NgramHash
from outlast.backends.shards import GatheredShard, SpreadNorm, SummedShard
from outlast.backends.torch.collectives import Collectives
from outlast.backends.torch.ops import TorchOps
from outlast.backends.weights import Matrix, Norm


class RankOps:
    """Only rank 0 knows the tokens and the images, so it sends the others whatever it makes of them."""

    def __init__(
        self, ops: TorchOps, rank: int, ranks: int, collectives: Collectives | None, *, shares_routes: bool = False
    ) -> None:
        """Without `collectives` the results have only the right shapes, which is enough for a GPU's self-check.

        `shares_routes` is for unlike GPUs, which round differently, and would sum parts of different experts.
        """
        self._ops, self._rank, self._ranks, self._collectives = ops, rank, ranks, collectives
        self._shares_routes = shares_routes

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := getattr(self._ops, name))
        return method

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Tensor:
        return self._shared(self._ops.zeros(table.inputs) if self._rank else self._ops.embed(table, token_ids, scale))

    def embed_ngrams(self, table: Matrix, hashing: NgramHash, layer: CacheLayer, batch: Batch) -> Tensor:
        if self._rank:
            return self._shared(self._ops.zeros(len(hashing.sizes) * table.inputs))
        return self._shared(self._ops.embed_ngrams(table, hashing, layer, batch))

    def overlay(self, x: Tensor, features: Floats, chosen: Indices, *, adds: bool = False) -> None:
        if chosen[: len(x)].any():
            if not self._rank:
                self._ops.overlay(x, features, chosen, adds=adds)
            x.copy_(self._shared(x))

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        if isinstance(weights, GatheredShard):
            own = self._ops.linear(self._gathered(x, weights.given, weights.inputs), weights)
            return self._gathered(own, weights.rows[0], weights.whole.outputs)
        out = self._ops.linear(x, weights)
        return self._summed(out) if isinstance(weights, SummedShard) else out

    def experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        out = self._ops.experts(x, self._shared(routes) if self._shares_routes else routes, experts)
        return self._summed(out) if isinstance(experts.down[0], SummedShard) else out

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if not isinstance(norm, SpreadNorm):
            return self._ops.add_norm(residual, update, norm)
        assert update is None
        x, sharers = residual.float(), self._ranks // norm.runs
        run = range(self._rank // sharers, self._rank // sharers + 1)
        squares = self._gathered(x.square().mean(1, keepdim=True), run, norm.runs)[:, run.start, None] / sharers
        return (x * (squares + norm.eps).rsqrt() * self._ops.weight(norm.weight)).to(residual.dtype)

    def _gathered(self, x: Tensor, own: range, width: int) -> Tensor:
        """A sum, since unlike an all-gather it allows shares of different widths."""
        return self._summed(torch.nn.functional.pad(x, (own.start, width - own.stop)))

    def _summed(self, x: Tensor) -> Tensor:
        if self._collectives:
            self._collectives.all_reduce(x := x.contiguous())
        return x

    def _shared(self, x: Tensor) -> Tensor:
        if self._collectives:
            self._collectives.broadcast(x := x.contiguous())
        return x
