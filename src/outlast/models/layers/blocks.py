"""The parts of a decoder layer. Like the decoder, they hold weight names and shapes, but no values."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from outlast.backends.batch import Batch, CacheLayer, CacheSpec, StateSpec
from outlast.backends.protocol import Activation, Array, Bidirectional, Experts, Ops, RelativeBias, Rotary
from outlast.backends.weights import Matrix, Norm, Vector


def _picked(ops: Ops[Array], x: Array, columns: tuple[range, ...]) -> Array:
    return ops.columns(x, columns) if columns else x


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Matrix
    output: Matrix
    cache: CacheSpec
    scale: float
    rotary: Rotary | None
    head_norms: tuple[Norm, ...] = ()  # per-head norms for queries, keys and values; a shorter tuple omits the rest
    soft_cap: float = 0.0
    sinks: Vector | None = None
    qkv_columns: tuple[range, ...] = ()  # picks queries, keys and values if `qkv`'s output has another layout
    gate_columns: tuple[range, ...] = ()  # the columns of `qkv`'s output whose sigmoid gates the attention output
    borrows_from: int | None = None  # KV sharing: the layer whose KV it reads. `qkv` then makes only queries
    is_bidirectional: bool = False  # within an image

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        projected = ops.linear(x, self.qkv)
        queries = ops.rotate_and_store(self.heads_of(ops, projected), angles, layer, batch, self.head_norms)
        heads = self.attend(ops, x, queries, angles, layer, batch)
        if self.gate_columns:
            heads = ops.gate(ops.columns(projected, self.gate_columns), "sigmoid", heads)
        return ops.linear(heads, self.output)

    def attend(
        self, ops: Ops[Array], x: Array, queries: Array, angles: Array | None, layer: CacheLayer, batch: Batch
    ) -> Array:
        """Runs once the keys and values of `x` are cached."""
        return ops.attention(
            queries, layer, batch, self.scale, self.soft_cap, sinks=self.sinks, is_bidirectional=self.is_bidirectional
        )

    def store(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> None:
        """Only caches the keys and values."""
        ops.rotate_and_store(self.heads_of(ops, ops.linear(x, self.qkv)), angles, layer, batch, self.head_norms)

    def heads_of(self, ops: Ops[Array], projected: Array) -> Array:
        """Returns the queries, keys and values in the output of `qkv`."""
        return _picked(ops, projected, self.qkv_columns)


@dataclass(frozen=True, kw_only=True)
class NormedAttention(Attention):
    """Its norms of queries and of keys span all the heads."""

    query_norm: Norm
    key_norm: Norm

    def heads_of(self, ops: Ops[Array], projected: Array) -> Array:
        queries, keys = self.query_norm.weight.size, self.key_norm.weight.size
        places = range(queries), range(queries, queries + keys), range(queries + keys, queries + 2 * keys)
        q, k, v = (ops.columns(projected, (place,)) for place in places)
        return ops.join([ops.add_norm(q, None, self.query_norm), ops.add_norm(k, None, self.key_norm), v])


@dataclass(frozen=True, kw_only=True)
class EncoderAttention(Attention):
    """Attention to both sides, over a sequence that one step holds whole. `cache` gives only the heads' shape."""

    reach: int = 0  # the tokens that a query sees to each side; 0 for all
    bias: RelativeBias | None = None

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        rule = Bidirectional(
            kv_heads=self.cache.kv_heads,
            head_dim=self.cache.head_dim,
            scale=self.scale,
            reach=self.reach,
            norms=self.head_norms,
            bias=self.bias,
        )
        return ops.linear(ops.encoder_attention(ops.linear(x, self.qkv), angles, rule, batch), self.output)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet: linear attention with a recurrent state of fixed size."""

    rotary: ClassVar[None] = None

    qkv: Matrix
    convolution: Vector
    gates: Matrix
    a_log: Vector
    dt_bias: Vector
    cache: StateSpec
    head_norm: Norm
    output_gate: Matrix | tuple[range, ...]  # a matrix of its own, or columns of `qkv`'s output
    output: Matrix
    qkv_columns: tuple[range, ...] = ()  # picks queries, keys and values if `qkv`'s output has another layout
    gate_columns: tuple[range, ...] = ()  # likewise for the output of `gates`
    output_activation: Activation = "silu"  # of the output gate

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        projected, own = ops.linear(x, self.qkv), self.output_gate
        qkv = ops.convolve(_picked(ops, projected, self.qkv_columns), self.convolution, layer, batch)
        gates = _picked(ops, ops.linear(x, self.gates), self.gate_columns)
        heads = ops.delta_rule(qkv, gates, self.a_log, self.dt_bias, layer, batch)
        gate = ops.linear(x, own) if isinstance(own, Matrix) else ops.columns(projected, own)
        normed = ops.add_norm(heads, None, self.head_norm)
        return ops.linear(ops.gate(gate, self.output_activation, normed), self.output)


class FeedForward(Protocol):
    """A feed-forward block. It must be a dataclass whose fields hold its weights."""

    def __call__(self, ops: Ops[Array], x: Array) -> Array: ...


@dataclass(frozen=True)
class Mlp:
    """An MLP. It is gated if `up` has twice as many outputs as `down` has inputs: the gate's outputs come first."""

    up: Matrix
    activation: Activation
    down: Matrix

    @property
    def is_gated(self) -> bool:
        return self.up.outputs == 2 * self.down.inputs

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        if self.is_gated:
            return ops.linear(ops.gated_linear(x, self.up, self.activation), self.down)
        return ops.linear(ops.activated_linear(x, self.up, self.activation), self.down)


def mlp_of(name: str, modules: str, sizes: tuple[int, int, int], activation: Activation, bias: bool = True) -> Mlp:
    """Builds an MLP from module names such as "gate_proj up_proj down_proj", and the input, inner and output sizes."""
    (*ups, down), (inputs, inner, outputs) = modules.split(), sizes
    up = Matrix.of({f"{name}.{module}": inner for module in ups}, inputs, bias)
    return Mlp(up, activation, Matrix.of({f"{name}.{down}": outputs}, inner, bias))


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    experts: Experts
    renormalizes: bool = True
    shared: tuple[Matrix, Mlp] | None = None  # the shared expert, after its one-output sigmoid gate

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        routes = ops.route(ops.linear(x, self.router), self.experts.top_k, renormalizes=self.renormalizes)
        out = ops.experts(x, routes, self.experts)
        if self.shared:
            gate, expert = self.shared
            ops.add(out, ops.gate(ops.linear(x, gate), "sigmoid", expert(ops, x)))
        return out


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """Gemma 4's per-layer embeddings (PLE). Each layer uses its own range of the columns."""

    embedding: Matrix
    embedding_scale: float
    projection: Matrix  # applied to the main token embedding
    norm: Norm

    def __call__(self, ops: Ops[Array], embedded: Array, batch: Batch) -> Array:
        inputs = ops.add_norm(ops.linear(embedded, self.projection), None, self.norm)
        ops.add(inputs, ops.embed(self.embedding, batch.token_ids, self.embedding_scale))
        return inputs


@dataclass(frozen=True, kw_only=True)
class InputBlock:
    """Mixes a layer's columns of the `LayerInputs` into the residual stream."""

    columns: range
    gate: Matrix
    activation: Activation
    output: Matrix
    norm: Norm

    def __call__(self, ops: Ops[Array], x: Array, inputs: Array) -> Array:
        gated = ops.gate(ops.linear(x, self.gate), self.activation, ops.columns(inputs, (self.columns,)))
        return ops.add_norm(ops.linear(gated, self.output), None, self.norm)
