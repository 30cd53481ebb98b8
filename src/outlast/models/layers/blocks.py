"""The parts of a layer. Like the decoder, they hold names and shapes, and no values."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from outlast.backends.batch import Batch, CacheLayer, CacheSpec, StateSpec
from outlast.backends.protocol import Activation, Array, Experts, Ops, Rotary
from outlast.backends.weights import Matrix, Norm, Vector


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Matrix
    output: Matrix
    cache: CacheSpec
    scale: float
    rotary: Rotary | None
    head_norms: tuple[Norm, ...] = ()  # for as many of queries, keys and values as it has
    soft_cap: float = 0.0
    sinks: Vector | None = None
    qkv_columns: tuple[range, ...] = ()  # where the product is not just queries, keys and values, in that order
    gate_columns: tuple[range, ...] = ()  # of the product, whose sigmoid multiplies the heads' results
    borrows_from: int | None = None  # the layer whose keys and values it reads. Then `qkv` makes only queries
    is_bidirectional: bool = False  # within an image

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        product = ops.linear(x, self.qkv)
        qkv = ops.columns(product, self.qkv_columns) if self.qkv_columns else product
        queries = ops.rotate_and_store(qkv, angles, layer, batch, self.head_norms)
        heads = ops.attention(
            queries, layer, batch, self.scale, self.soft_cap, sinks=self.sinks, is_bidirectional=self.is_bidirectional
        )
        if self.gate_columns:
            heads = ops.gate(ops.columns(product, self.gate_columns), "sigmoid", heads)
        return ops.linear(heads, self.output)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Takes the place of attention, with a state of fixed size."""

    rotary: ClassVar[None] = None

    qkv: Matrix
    convolution: Vector
    gates: Matrix
    a_log: Vector
    dt_bias: Vector
    cache: StateSpec
    head_norm: Norm
    output_gate: Matrix
    output: Matrix

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        qkv = ops.convolve(ops.linear(x, self.qkv), self.convolution, layer, batch)
        heads = ops.delta_rule(qkv, ops.linear(x, self.gates), self.a_log, self.dt_bias, layer, batch)
        gated = ops.gate(ops.linear(x, self.output_gate), "silu", ops.add_norm(heads, None, self.head_norm))
        return ops.linear(gated, self.output)


class FeedForward(Protocol):
    """A dataclass, whose fields hold its weights."""

    def __call__(self, ops: Ops[Array], x: Array) -> Array: ...


@dataclass(frozen=True)
class Mlp:
    """Gated if `up` has twice the outputs that `down` takes: first the gate's, then the others."""

    up: Matrix
    activation: Activation
    down: Matrix

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        gated = self.up.outputs == 2 * self.down.inputs
        return ops.linear(ops.activate(ops.linear(x, self.up), self.activation, gated=gated), self.down)


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    experts: Experts
    renormalizes: bool = True
    shared: tuple[Matrix, Mlp] | None = None  # an expert that every row takes, behind a gate of one output

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        routes = ops.route(ops.linear(x, self.router), self.experts.top_k, renormalizes=self.renormalizes)
        out = ops.experts(x, routes, self.experts)
        if self.shared:
            gate, expert = self.shared
            ops.add(out, ops.gate(ops.linear(x, gate), "sigmoid", expert(ops, x)))
        return out


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """Gemma 4's second embedding, of which each layer takes some columns."""

    embedding: Matrix
    embedding_scale: float
    projection: Matrix  # of the first embedding
    norm: Norm

    def __call__(self, ops: Ops[Array], embedded: Array, batch: Batch) -> Array:
        inputs = ops.add_norm(ops.linear(embedded, self.projection), None, self.norm)
        ops.add(inputs, ops.embed(self.embedding, batch.token_ids, self.embedding_scale))
        return inputs


@dataclass(frozen=True, kw_only=True)
class InputBlock:
    """Brings a layer's columns of the `LayerInputs` into the residual."""

    columns: range
    gate: Matrix
    activation: Activation
    output: Matrix
    norm: Norm

    def __call__(self, ops: Ops[Array], x: Array, inputs: Array) -> Array:
        gated = ops.gate(ops.linear(x, self.gate), self.activation, ops.columns(inputs, (self.columns,)))
        return ops.add_norm(ops.linear(gated, self.output), None, self.norm)
