"""The decoder that every family describes itself in. It holds names and shapes, and no values."""

import dataclasses
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Protocol

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, CacheSpec, Floats
from outlast.backends.protocol import Activation, Array, Ops, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm, Vector, Weight
from outlast.common.sizes import ceil_div

_MOST_CACHE_GROUPS = 8


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Matrix
    output: Matrix
    cache: CacheSpec
    scale: float
    rotary: Rotary | None
    head_norms: tuple[Norm, Norm] | None = None  # of queries and of keys
    soft_cap: float = 0.0

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        queries = ops.rotate_and_store(ops.linear(x, self.qkv), angles, layer, batch, self.head_norms)
        return ops.linear(ops.attention(queries, layer, batch, self.scale, self.soft_cap), self.output)


@dataclass(frozen=True)
class Mlp:
    """Gated if `up` has twice the outputs that `down` takes: first the gate's, then the others."""

    up: Matrix
    activation: Activation
    down: Matrix

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        gated = self.up.outputs == 2 * self.down.inputs
        return ops.linear(ops.activate(ops.linear(x, self.up), self.activation, gated=gated), self.down)


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm | None
    attention: Attention
    attention_output_norm: Norm | None = None
    mlp_norm: Norm | None
    mlp: Mlp
    mlp_output_norm: Norm | None = None


class Tower(Protocol):
    """A dataclass, whose fields hold its weights."""

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        """A row of features for each of a tile's tokens. Between layers it yields the multiplications it has done."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Matrix
    embedding_scale: float = 1.0
    position_embedding: Matrix | None = None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    logit_cap: float = 0.0
    tower: Tower | None = None
    context_length: int
    unused_tensors: tuple[str, ...] = ()  # patterns of those that a checkpoint may have beside the weights
    overflows_float16: bool = False

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @property
    def has_grid_positions(self) -> bool:
        """Whether a picture's tokens are placed by row and column."""
        return any(layer.attention.rotary and any(layer.attention.rotary.axes) for layer in self.layers)

    def hidden_states(self, ops: Ops[Array], batch: Batch) -> Array:
        def normed(residual: Array, update: Array | None, norm: Norm | None) -> Array:
            if norm:
                return ops.add_norm(residual, update, norm)
            if update is not None:
                ops.add(residual, update)
            return residual

        rotaries = dict.fromkeys(layer.attention.rotary for layer in self.layers)
        angles = {rotary: ops.rotary_angles(batch.rotary_positions, rotary) for rotary in rotaries if rotary}
        residual = ops.embed(self.embedding, batch.token_ids, self.embedding_scale)
        if self.tower:
            ops.overlay(residual, batch.image_features, batch.is_image)
        update = ops.embed(self.position_embedding, batch.positions) if self.position_embedding else None
        for layer, cache in zip(self.layers, self._cache_layout()[1], strict=True):
            turns = angles[layer.attention.rotary] if layer.attention.rotary else None
            update = layer.attention(ops, normed(residual, update, layer.attention_norm), turns, cache, batch)
            update = normed(update, None, layer.attention_output_norm)
            update = layer.mlp(ops, normed(residual, update, layer.mlp_norm))
            update = normed(update, None, layer.mlp_output_norm)
        return ops.add_norm(residual, update, self.final_norm)

    def logits(self, ops: Ops[Array], hidden_states: Array, batch: Batch) -> Array:
        logits = ops.linear(ops.gather(hidden_states, batch.logit_rows), self.head)
        if self.logit_cap:
            ops.soft_cap(logits, self.logit_cap)
        return logits

    def weights(self) -> list[Weight]:
        """Each once, in the order of use."""
        return list(dict.fromkeys(_weights_in(self)))

    def layer_matrices(self) -> list[Matrix]:
        return [weight for weight in _weights_in(self.layers) if isinstance(weight, Matrix)]

    def cache_groups(self) -> list[CacheGroup]:
        return self._cache_layout()[0]

    def _cache_layout(self) -> tuple[list[CacheGroup], list[CacheLayer]]:
        """Groups have the same number of layers, so that a block which one frees can serve another."""
        counts = Counter(layer.attention.cache for layer in self.layers)

        def cost(size: int) -> tuple[bool, int, int]:
            groups = sum(ceil_div(count, size) for count in counts.values())
            return groups > _MOST_CACHE_GROUPS, groups * size, groups

        size = min(range(1, len(self.layers) + 1), key=cost)
        numbers: dict[tuple[CacheSpec, int], int] = {}
        seen: Counter[CacheSpec] = Counter()
        places = []
        for spec in (layer.attention.cache for layer in self.layers):
            places.append(CacheLayer(numbers.setdefault((spec, seen[spec] // size), len(numbers)), seen[spec] % size))
            seen[spec] += 1
        return [CacheGroup(spec, size) for spec, _ in numbers], places


def _weights_in(part: object) -> Iterator[Weight]:
    if isinstance(part, Matrix | Vector):
        yield part
    if isinstance(part, tuple | list):
        for child in part:
            yield from _weights_in(child)
    elif dataclasses.is_dataclass(part) and not isinstance(part, Rotary | Vector):
        for field in dataclasses.fields(part):
            yield from _weights_in(getattr(part, field.name))
