"""The native `Ops`. Each op joins a C++ program, which either runs it eagerly or replays all ops in one call."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.backends.batch import Batch, CacheLayer, CacheSpec, Floats, Indices, StateSpec, adapter_runs
from outlast.backends.cpu.absorbed import head_matrices
from outlast.backends.cpu.weight_file import FULL_BITS, PackedWeights
from outlast.backends.protocol import (
    Activation,
    Bidirectional,
    ClampedGate,
    Experts,
    Latents,
    NgramHash,
    Ops,
    Rotary,
    Scan,
    SigmoidRouting,
)
from outlast.backends.weights import LoraWeights, Matrix, Norm, Vector
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.sizes import ceil_div, round_up

_WIDEST_VECTOR = 16  # floats


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Allocates zeroed bytes that start on a cache line."""
    memory = np.zeros(size + 64, np.uint8)
    skip = -memory.ctypes.data % 64
    return memory[skip : skip + size]


def head_units(head_dim: int, bits: int = 16) -> int:
    """The 32-bit units that one head's keys, or values, take in a block. Each token has one more for its scale."""
    return BLOCK_TOKENS * (round_up(head_dim, _native.CACHE_DIM_MULTIPLE) * bits // 32 + 1)


class Rows:
    """A handle to an activation buffer. Once model code drops the handle, later ops reuse the buffer."""

    def __init__(self, buffer: Floats) -> None:
        self.buffer = buffer
        self.count: int = buffer.shape[0]
        self.width: int = buffer.shape[1]


class GroupCache(NamedTuple):
    spec: CacheSpec
    units: Indices  # [blocks, layers, kv_heads, keys and values, units]


class LayerStates(NamedTuple):
    spec: StateSpec
    inputs: Floats  # both are [slots, floats]
    matrices: Floats


@dataclass
class LoadedModel:
    """The weights, LoRA adapters, KV cache and recurrent states that the ops work on."""

    device: _native.Device
    weights: PackedWeights
    caches: list[GroupCache] = field(default_factory=list)
    pooled_keys: list[list[Indices]] = field(default_factory=list)  # by group and layer, as [blocks, units]
    states: list[LayerStates] = field(default_factory=list)
    low_ranks: defaultdict[Matrix, _native.LoraSlots] = field(default_factory=lambda: defaultdict(_native.LoraSlots))
    # LoRA on embeddings, by slot and table: A with one row per token, and B.
    embedding_loras: dict[int, dict[Matrix, tuple[Floats, _native.PackedMatrix]]] = field(default_factory=dict)

    def load_adapter(self, slot: int, terms: Sequence[LoraWeights]) -> None:
        self.embedding_loras[slot] = {
            term.matrix: (term.down.T.copy(), self._packed(term.up)) for term in terms if term.is_lookup
        }
        for matrix, low_ranks in self.low_ranks.items():
            own = (term for term in terms if term.matrix == matrix and not term.is_lookup)
            low_ranks.assign(
                slot, [(self._packed(term.down), self._packed(term.up), term.first_output) for term in own]
            )

    def _packed(self, values: Floats) -> _native.PackedMatrix:
        (outputs, inputs), form = values.shape, _native.WeightFormat(FULL_BITS)
        memory = aligned_bytes(self.device.matrix_bytes(outputs, inputs, form))
        packed = _native.PackedMatrix(memory, outputs, inputs, form)
        self.device.pack(packed, 0, values)
        return packed


class _NativeOps:
    def __init__(self, loaded: LoadedModel, adapter_slots: Indices | None, *, eager: bool) -> None:
        self._program = _native.Program(loaded.device, eager=eager)
        self._loaded, self._weights, self._adapter_slots = loaded, loaded.weights, adapter_slots
        self._spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)

    def _new(self, count: int, width: int) -> Rows:
        spare = self._spare[count, width]
        rows = Rows(spare.pop() if spare else aligned_bytes(4 * count * width).view(np.float32).reshape(count, width))
        weakref.finalize(rows, spare.append, rows.buffer)
        return rows

    def _norm(self, norm: Norm) -> _native.Norm:
        return _native.Norm(
            self._weights.vector(norm.weight), self._vector(norm.bias), norm.eps, norm.centered, norm.groups
        )

    def _vector(self, weight: Vector | None) -> Floats | None:
        return self._weights.vector(weight) if weight else None

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Rows:
        out, [(packed, _)] = self._new(len(token_ids), table.inputs), self._weights.segments(table)
        self._program.embed(packed, token_ids, scale, out.buffer)
        return out

    def embed_ngrams(self, table: Matrix, hashing: NgramHash, layer: CacheLayer, batch: Batch) -> Rows:
        out = self._new(len(batch.token_ids), len(hashing.sizes) * table.inputs)
        [(packed, _)], history = self._weights.segments(table), self._history(layer, batch)
        multipliers, sizes = np.array(hashing.multipliers, np.int64), np.array(hashing.sizes, np.int64)
        self._program.embed_ngrams(
            packed, batch.token_ids, multipliers, sizes, hashing.boundary_id, history, out.buffer
        )
        return out

    def _history(self, layer: CacheLayer, batch: Batch) -> _native.StepStates:
        assert layer.history is not None
        return _step_states(self._loaded.states[layer.history].inputs, batch)

    def gather(self, x: Rows, rows: Indices) -> Rows:
        out = self._new(len(rows), x.width * rows[0].size)
        self._program.gather(x.buffer, rows, out.buffer)
        return out

    def columns(self, x: Rows, runs: tuple[range, ...]) -> Rows:
        out = self._new(x.count, sum(map(len, runs)))
        self._program.columns(x.buffer, [(run.start, len(run)) for run in runs], out.buffer)
        return out

    def join(self, parts: Sequence[Rows]) -> Rows:
        out = self._new(parts[0].count, sum(part.width for part in parts))
        self._program.join([part.buffer for part in parts], out.buffer)
        return out

    def overlay(self, x: Rows, features: Floats, chosen: Indices, *, adds: bool = False) -> None:
        self._program.overlay(x.buffer, features, chosen, adds)

    def linear(self, x: Rows, weights: Matrix) -> Rows:
        assert x.width == weights.inputs, f"{weights.parts[0][0]} takes {weights.inputs} inputs, not {x.width}"
        out = self._new(x.count, weights.outputs)
        self._program.linear(x.buffer, self._weights.segments(weights), self._vector(weights.bias), None, out.buffer)
        if self._adapter_slots is not None:
            self._program.adapt(x.buffer, self._loaded.low_ranks[weights], self._adapter_slots, out.buffer)
        return out

    def gated_linear(self, x: Rows, weights: Matrix, kind: Activation) -> Rows:
        segments = self._weights.segments(weights)
        if len(segments) > 1 or self._adapter_slots is not None or weights.outputs // 2 % _native.GATED_MULTIPLE:
            return self.activate(self.linear(x, weights), kind, gated=True)
        out = self._new(x.count, weights.outputs // 2)
        self._program.linear(x.buffer, segments, self._vector(weights.bias), _native.Activation[kind], out.buffer)
        return out

    def activated_linear(self, x: Rows, weights: Matrix, kind: Activation) -> Rows:
        if self._adapter_slots is not None:
            return self.activate(self.linear(x, weights), kind)
        out, segments = self._new(x.count, weights.outputs), self._weights.segments(weights)
        self._program.linear(x.buffer, segments, self._vector(weights.bias), _native.Activation[kind], out.buffer)
        return out

    def route(self, logits: Rows, top_k: int, *, renormalizes: bool, scales: Vector | None = None) -> Rows:
        out = self._new(logits.count, 2 * top_k)
        self._program.route(logits.buffer, renormalizes, self._vector(scales), out.buffer)
        return out

    def route_by_sigmoid(self, logits: Rows, top_k: int, rule: SigmoidRouting) -> Rows:
        out = self._new(logits.count, 2 * top_k)
        routing = _native.SigmoidRouting(rule.groups, rule.top_groups, rule.renormalizes, rule.eps, rule.scale)
        self._program.route_by_sigmoid(logits.buffer, routing, self._vector(rule.bias), out.buffer)
        return out

    def experts(self, x: Rows, routes: Rows, experts: Experts) -> Rows:
        out, kind = self._new(x.count, x.width), experts.activation
        up, down = (
            [(self._weights.segments(matrix), self._vector(matrix.bias)) for matrix in matrices]
            for matrices in (experts.up, experts.down)
        )
        name, clamped = ("sigmoid", kind) if isinstance(kind, ClampedGate) else (kind, ClampedGate(0, 0))
        self._program.experts(x.buffer, routes.buffer, up, down, _native.Activation[name], *clamped, out.buffer)
        return out

    def add(self, residual: Rows, update: Rows) -> None:
        self._program.add(residual.buffer, update.buffer)

    def add_norm(self, residual: Rows, update: Rows | None, norm: Norm) -> Rows:
        out = self._new(residual.count, residual.width)
        self._program.add_norm(residual.buffer, update.buffer if update else None, self._norm(norm), out.buffer)
        return out

    def activate(self, x: Rows, kind: Activation, *, gated: bool = False) -> Rows:
        out = self._new(x.count, x.width // 2 if gated else x.width)
        self._program.activate(x.buffer, _native.Activation[kind], out.buffer)
        return out

    def gate(self, x: Rows, kind: Activation, values: Rows) -> Rows:
        out = self._new(values.count, values.width)
        self._program.gate(x.buffer, _native.Activation[kind], values.buffer, out.buffer)
        return out

    def mix_streams(self, logits: Rows, streams: Rows, count: int) -> Rows:
        out = self._new(streams.count, streams.width // count)
        self._program.mix_streams(logits.buffer, streams.buffer, out.buffer)
        return out

    def add_to_streams(self, streams: Rows, logits: Rows, update: Rows) -> None:
        self._program.add_to_streams(streams.buffer, logits.buffer, update.buffer)

    def gate_by_match(self, queries: Rows, keys: Rows, values: Rows) -> Rows:
        out = self._new(queries.count, queries.width)
        self._program.gate_by_match(queries.buffer, keys.buffer, values.buffer, out.buffer)
        return out

    def scale(self, x: Rows, factor: Vector) -> None:
        self._program.scale(x.buffer, self._weights.vector(factor).item())

    def soft_cap(self, x: Rows, cap: float) -> None:
        self._program.soft_cap(x.buffer, cap)

    def rotary_angles(self, positions: Indices, rotary: Rotary, is_long: Indices | None = None) -> Rows:
        def angles(frequencies: tuple[float, ...]) -> Rows:
            out = self._new(len(positions), 2 * len(frequencies) + bool(rotary.query_growth))
            axes, factors = (
                np.array(rotary.axes, np.int32),
                (rotary.amplitude, rotary.query_growth, rotary.query_period),
            )
            self._program.rotary_angles(positions, np.array(frequencies, "f"), axes, *factors, out.buffer)
            return out

        out = angles(rotary.frequencies)
        if rotary.long_frequencies and is_long is not None:
            self.overlay(out, angles(rotary.long_frequencies).buffer, is_long)
        return out

    def rotate_and_store(
        self, qkv: Rows, angles: Rows | None, layer: CacheLayer, batch: Batch, norms: tuple[Norm, ...] = ()
    ) -> Rows:
        spec, units = self._loaded.caches[layer.group]
        kv_heads = 0 if layer.is_borrowed else spec.kv_heads
        out = self._new(qkv.count, qkv.width - 2 * kv_heads * spec.head_dim)
        query_norm, key_norm, value_norm, *_ = *map(self._norm, norms), None, None, None
        self._program.rotate_and_store(
            *(qkv.buffer, query_norm, key_norm, value_norm, angles.buffer if angles else None),
            *(units[:, layer.index, :kv_heads], spec.head_dim, batch.slots[layer.group], out.buffer),
        )
        return out

    def attention(
        self,
        queries: Rows,
        layer: CacheLayer,
        batch: Batch,
        scale: float,
        soft_cap: float = 0.0,
        *,
        sinks: Vector | None = None,
        is_bidirectional: bool = False,
    ) -> Rows:
        spec, units = self._loaded.caches[layer.group]
        out = self._new(queries.count, queries.width // spec.key_dim * spec.head_dim)
        self._program.attention(
            queries.buffer,
            units[:, layer.index],
            spec.head_dim,
            _step_sequences(layer, batch),
            _native.AttentionParams(scale, soft_cap, spec.window),
            batch.visible_ends if is_bidirectional else None,
            self._vector(sinks),
            out.buffer,
        )
        return out

    def encoder_attention(self, qkv: Rows, angles: Rows | None, rule: Bidirectional, batch: Batch) -> Rows:
        heads, biases = qkv.width // rule.head_dim - 2 * rule.kv_heads, None
        if rule.bias:
            buckets = np.pad(rule.bias.buckets, _WIDEST_VECTOR)
            biases = self._weights.vector(rule.bias.table).reshape(heads, -1).take(buckets, axis=1)
        out, (query_norm, key_norm) = self._new(qkv.count, heads * rule.head_dim), rule.norms or (None, None)
        self._program.encoder_attention(
            qkv.buffer,
            self._norm(query_norm) if query_norm else None,
            self._norm(key_norm) if key_norm else None,
            angles.buffer if angles else None,
            _native.EncoderAttention(heads, rule.kv_heads, rule.head_dim, rule.scale, rule.reach),
            biases,
            batch.row_starts,
            out.buffer,
        )
        return out

    def sparse_attention(
        self,
        queries: Rows,
        projected: Rows,
        angles: Rows,
        norms: tuple[Norm, Norm],
        layer: CacheLayer,
        batch: Batch,
        scale: float,
    ) -> Rows:
        (spec, units), sequences = self._loaded.caches[layer.group], _step_sequences(layer, batch)
        assert spec.index
        chosen, out = self._new(queries.count, spec.index.top_k + 1), self._new(queries.count, queries.width)
        groups, group_tokens = chosen.buffer.view(np.int32), spec.index.group_tokens
        self._program.select_groups(
            projected.buffer,
            self._norm(norms[0]),
            self._norm(norms[1]),
            angles.buffer,
            group_tokens,
            self._loaded.pooled_keys[layer.group][layer.index],
            batch.slots[layer.group],
            self._history(layer, batch),
            sequences,
            groups,
        )
        self._program.sparse_attention(
            queries.buffer, units[:, layer.index], spec.head_dim, sequences, scale, groups, group_tokens, out.buffer
        )
        return out

    def latent_attention(
        self, queries: Rows, latents: Rows, angles: Rows, rule: Latents, layer: CacheLayer, batch: Batch, scale: float
    ) -> Rows:
        (spec, units), (keys, values) = self._loaded.caches[layer.group], head_matrices(rule.up)
        starts = range(0, queries.width, queries.width // len(keys))
        unrotated = self.columns(queries, tuple(range(start, start + keys[0].inputs) for start in starts))
        absorbed = self._head_linear(unrotated, keys, spec.key_dim)
        self._program.store_latents(
            queries.buffer,
            latents.buffer,
            self._norm(rule.norm),
            angles.buffer,
            rule.is_interleaved,
            units[:, layer.index],
            batch.slots[layer.group],
            absorbed.buffer,
        )
        return self._head_linear(self.attention(absorbed, layer, batch, scale), values, values[0].outputs)

    def _head_linear(self, x: Rows, heads: list[Matrix], head_width: int) -> Rows:
        out = self._new(x.count, len(heads) * head_width)
        self._program.head_linear(x.buffer, [self._weights.segments(head)[0][0] for head in heads], out.buffer)
        return out

    def convolve(
        self,
        x: Rows,
        weights: Vector,
        layer: CacheLayer,
        batch: Batch,
        *,
        bias: Vector | None = None,
        first: int = 0,
        dilation: int = 1,
    ) -> Rows:
        return self._convolve(x, weights, bias, layer, batch, first=first, is_gated=False, dilation=dilation)

    def gated_convolve(
        self, x: Rows, weights: Vector, layer: CacheLayer, batch: Batch, *, bias: Vector | None = None
    ) -> Rows:
        return self._convolve(x, weights, bias, layer, batch, first=x.width // 3 * 2, is_gated=True)

    def _convolve(
        self,
        x: Rows,
        weights: Vector,
        bias: Vector | None,
        layer: CacheLayer,
        batch: Batch,
        first: int,
        is_gated: bool,
        dilation: int = 1,
    ) -> Rows:
        spec, inputs, _ = self._loaded.states[layer.index]
        out, taps, states = (
            self._new(x.count, spec.channels),
            self._weights.vector(weights),
            _step_states(inputs, batch),
        )
        self._program.convolve(x.buffer, first, is_gated, taps, self._vector(bias), dilation, states, out.buffer)
        return out

    def selective_scan(self, xbc: Rows, projected: Rows, rule: Scan, layer: CacheLayer, batch: Batch) -> Rows:
        spec, _, matrices = self._loaded.states[layer.index]
        out, states = self._new(xbc.count, spec.value_heads * spec.value_dim), _step_states(matrices, batch)
        a_log, dt_bias, skips = map(self._weights.vector, (rule.a_log, rule.dt_bias, rule.skips))
        self._program.selective_scan(
            xbc.buffer, projected.buffer, a_log, dt_bias, skips, rule.step_range, spec.key_heads, states, out.buffer
        )
        return out

    def delta_rule(
        self, qkv: Rows, gates: Rows, a_log: Vector, dt_bias: Vector, layer: CacheLayer, batch: Batch
    ) -> Rows:
        spec, _, matrices = self._loaded.states[layer.index]
        out, states = self._new(qkv.count, spec.value_heads * spec.value_dim), _step_states(matrices, batch)
        log_decay, bias = map(self._weights.vector, (a_log, dt_bias))
        self._program.delta_rule(qkv.buffer, gates.buffer, log_decay, bias, spec.key_heads, states, out.buffer)
        return out


def _step_states(slots: Floats, batch: Batch) -> _native.StepStates:
    return _native.StepStates(slots, batch.row_starts, batch.state_sources, batch.state_saves)


def _step_sequences(layer: CacheLayer, batch: Batch) -> _native.StepSequences:
    return _native.StepSequences(batch.row_starts, batch.context_lengths, batch.block_tables[layer.group])


class Recorder(_NativeOps):
    """The native `Recording`: traces model code once, and replays it in C++."""

    def __init__(
        self, loaded: LoadedModel, function: Callable[[Ops[Rows]], Rows], adapter_slots: Indices | None
    ) -> None:
        super().__init__(loaded, adapter_slots, eager=False)
        self._eager = _native.Program(loaded.device, eager=True)
        self.before_run: list[Callable[[int], None]] = []
        self.output = function(self)

    def run(self, rows: int) -> None:
        for prepare in self.before_run:
            prepare(rows)
        self._program.run(rows)

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Rows:
        out = super().embed(table, token_ids, scale)
        if self._adapter_slots is not None:
            updates, is_adapted = np.zeros_like(out.buffer), np.zeros_like(token_ids)
            self.before_run.append(functools.partial(self._embed_lora, table, token_ids, scale, updates, is_adapted))
            self.overlay(out, updates, is_adapted, adds=True)
        return out

    def _embed_lora(
        self, table: Matrix, token_ids: Indices, scale: float, updates: Floats, is_adapted: Indices, rows: int
    ) -> None:
        """Writes what each row's LoRA adapter adds to the row's embedding."""
        is_adapted[:rows] = 0
        for slot, run in adapter_runs(self._adapter_slots, rows):
            if lookup := self._loaded.embedding_loras.get(slot, {}).get(table):
                factors, up = lookup
                self._eager.linear(factors[token_ids[run]] * np.float32(scale), [(up, 0)], None, None, updates[run])
                is_adapted[run] = 1


class EagerOps(_NativeOps):
    """The native `TowerOps`."""

    def array(self, values: Floats) -> Rows:
        return Rows(np.array(values, np.float32, order="C"))

    def values(self, x: Rows) -> Floats:
        return x.buffer.copy()

    def vector(self, weight: Vector) -> Floats:
        return self._weights.vector(weight)

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        return Rows(x.buffer.clip(low, high))

    def dense_attention(self, qkv: Rows, angles: Rows | None, heads: int, spans: Sequence[int]) -> Rows:
        """Runs the paged kernel on a scratch cache, in which each span is a sequence."""
        head_dim, span_blocks = qkv.width // (3 * heads), ceil_div(max(spans), BLOCK_TOKENS)
        lengths, starts = np.array(spans, np.int32), np.cumsum([0, *spans], dtype=np.int32)
        tables = np.arange(len(spans) * span_blocks, dtype=np.int32).reshape(len(spans), span_blocks)
        slots = np.arange(qkv.count, dtype=np.int32) + np.repeat(tables[:, 0] * BLOCK_TOKENS - starts[:-1], lengths)
        scratch = self._new(tables.size, heads * 2 * head_units(head_dim))
        cache = scratch.buffer.view(np.int32).reshape(tables.size, heads, 2, -1)
        queries, out = (self._new(qkv.count, heads * head_dim) for _ in range(2))
        cos_sin, rule = angles.buffer if angles else None, _native.AttentionParams(head_dim**-0.5, 0, 0)
        self._program.rotate_and_store(qkv.buffer, None, None, None, cos_sin, cache, head_dim, slots, queries.buffer)
        ends, sequences = np.repeat(lengths, lengths), _native.StepSequences(starts, lengths, tables)
        self._program.attention(queries.buffer, cache, head_dim, sequences, rule, ends, None, out.buffer)
        return out
