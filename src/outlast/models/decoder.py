"""The decoder that every family describes itself in. It holds names and shapes, and no values."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, CacheSpec
from outlast.backends.protocol import Array, Ops
from outlast.backends.weights import Matrix, Vector, Weight


@dataclass(frozen=True)
class Norm:
    weight: Vector
    eps: float

    def __call__(self, ops: Ops[Array], residual: Array, update: Array | None) -> Array:
        return ops.add_rms_norm(residual, update, self.weight, self.eps)


@dataclass(frozen=True)
class Attention:
    qkv: Matrix
    output: Matrix
    cache: CacheSpec
    scale: float

    def __call__(self, ops: Ops[Array], x: Array, angles: Array, layer: CacheLayer, batch: Batch) -> Array:
        queries = ops.rotate_and_store(ops.linear(x, self.qkv), angles, layer, batch)
        return ops.linear(ops.attention(queries, layer, batch, self.scale), self.output)


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Matrix
    down: Matrix

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        return ops.linear(ops.gated_silu(ops.linear(x, self.gate_up)), self.down)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMlp


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    rotary_frequencies: NDArray[np.float32]
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix

    def hidden_states(self, ops: Ops[Array], batch: Batch) -> Array:
        angles = ops.rotary_angles(batch.positions, self.rotary_frequencies)
        residual, update = ops.embed(self.embedding, batch.token_ids), None
        for layer, cache in zip(self.layers, self._cache_layers(), strict=True):
            update = layer.attention(ops, layer.attention_norm(ops, residual, update), angles, cache, batch)
            update = layer.mlp(ops, layer.mlp_norm(ops, residual, update))
        return self.final_norm(ops, residual, update)

    def logits(self, ops: Ops[Array], hidden_states: Array, batch: Batch) -> Array:
        return ops.linear(ops.gather(hidden_states, batch.logit_rows), self.head)

    def weights(self) -> list[Weight]:
        """Each once, in the order of use."""
        return list(dict.fromkeys(_weights_in(self)))

    def cache_groups(self) -> list[CacheGroup]:
        counts = Counter(layer.attention.cache for layer in self.layers)
        return [CacheGroup(spec, layers) for spec, layers in counts.items()]

    def _cache_layers(self) -> list[CacheLayer]:
        groups = [group.spec for group in self.cache_groups()]
        specs = [layer.attention.cache for layer in self.layers]
        return [CacheLayer(groups.index(spec), specs[:at].count(spec)) for at, spec in enumerate(specs)]


def _weights_in(part: object) -> Iterator[Weight]:
    if isinstance(part, Matrix | Vector):
        yield part
    if isinstance(part, tuple):
        for child in part:
            yield from _weights_in(child)
    elif dataclasses.is_dataclass(part):
        for field in dataclasses.fields(part):
            yield from _weights_in(getattr(part, field.name))
