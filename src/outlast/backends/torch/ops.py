"""Each operation in plain PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import Batch, CacheLayer, CacheSpec, Floats, Indices, StateSpec, adapter_runs
from outlast.backends.protocol import (
    Activation,
    Bidirectional,
    ClampedGate,
    Experts,
    Latents,
    NgramHash,
    Rotary,
    Scan,
    SigmoidRouting,
)
from outlast.backends.torch import recurrence, sparse
from outlast.backends.torch.device import Device
from outlast.backends.torch.int8_cache import Cache
from outlast.backends.weights import Matrix, Norm, Vector, Weight
from outlast.common.cache_geometry import blocks_for
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import ProgressPage

MAX_SAMPLED_ROWS = 1 << 20  # per step, which samples at most one token per row
_PACKED_ROWS = 256  # an encoder's short sequences share one masked attention of about this size

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
}


class LayerStates(NamedTuple):
    """One recurrent layer's states, in float32 whatever the model's dtype."""

    spec: StateSpec
    inputs: Tensor  # [slots, taps - 1, channels]
    matrices: Tensor  # [slots, value_heads, key_dim, value_dim]


@dataclass
class LoadedModel:
    """The tensors that the ops work on. A KV cache is [layers, keys and values, blocks, tokens, kv_heads, head_dim].

    A latent cache has only keys.
    """

    device: Device
    dtype: torch.dtype
    progress: ProgressPage
    sampled_ids: Tensor  # the token ids that the last step sampled
    weights: dict[Weight, Tensor] = field(default_factory=dict)
    caches: list[tuple[CacheSpec, Cache]] = field(default_factory=list)
    pooled_keys: list[Tensor] = field(default_factory=list)  # by cache group, as [layers, blocks, groups, dim]
    states: list[LayerStates] = field(default_factory=list)
    # LoRA weights by slot, then by (matrix, whether it is used as an embedding).
    adapters: dict[int, dict[tuple[Matrix, bool], list[tuple[int, Tensor, Tensor]]]] = field(default_factory=dict)
    rotaries: dict[Rotary, tuple[Tensor, Tensor]] = field(default_factory=dict)  # axes and frequencies
    columns: dict[tuple[range, ...], Tensor] = field(default_factory=dict)


def _rotated(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    rotated = angles.shape[-1] // 2 * 2
    cos, sin = angles[:, None, :rotated].chunk(2, dim=-1)
    first, second = heads[..., :rotated].chunk(2, dim=-1)
    rest = heads[..., rotated:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    scale: float,
    cap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention on one sequence. Queries, keys and values are each [tokens, heads, head_dim]."""
    queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    if (cap or sinks is not None) and visible is not None:
        keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], dim=1) for part in (keys, values))
        scores = (queries @ keys.mT).float() * scale
        scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None, None])
        mixed = (scores - total).exp().to(values.dtype) @ values
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


def _packs(starts: list[int]) -> Iterator[slice]:
    """Groups adjacent sequences, given their first rows and the last one's end."""
    first = 0
    for start, end in itertools.pairwise(starts):
        if end - first > _PACKED_ROWS and start > first:
            yield slice(first, first := start)
    yield slice(first, starts[-1])


def _encoder_mask(owners: Tensor, reach: int, biases: Tensor | None) -> Tensor:
    """Which rows each row sees. With `biases`, by head and distance, it is what to add to the scores instead."""
    places = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
    visible = owners[:, None] == owners
    if reach:
        visible &= (places[:, None] - places).abs() <= reach
    if biases is None:
        return visible
    middle = biases.shape[1] // 2
    return biases[:, (places[:, None] - places).clamp(-middle, middle) + middle].masked_fill(~visible, -torch.inf)


class TorchOps:
    """The ops for one pass over the first `rows` rows of the batch, or with `rows=None` for a vision encoder."""

    def __init__(self, loaded: LoadedModel, rows: int | None = None, adapter_slots: Indices | None = None) -> None:
        self._loaded, self._weights, self._upload = loaded, loaded.weights, loaded.device.upload
        self._rows, self._adapter_slots = rows, adapter_slots

    def indices(self, buffer: Indices) -> Tensor:
        """This pass's rows of one of the batch's buffers, on the device."""
        return self._upload(buffer[: self._rows])

    def token_ids(self, buffer: Indices) -> Tensor:
        """Like `indices`, with each placeholder replaced by the token that the last step sampled."""
        ids = self.indices(buffer)
        return torch.where(ids < 0, self._loaded.sampled_ids.index_select(0, (~ids).clamp(min=0)), ids)

    def zeros(self, width: int) -> Tensor:
        assert self._rows
        return torch.zeros(self._rows, width, dtype=self._loaded.dtype, device=self._loaded.device.place)

    def weight(self, weight: Vector) -> Tensor:
        return self._weights[weight]

    def array(self, values: Floats) -> Tensor:
        return self._upload(values).to(self._loaded.dtype)

    def values(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def vector(self, weight: Vector) -> Floats:
        return self.values(self._weights[weight])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.hstack(list(parts))

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Tensor:
        rows = self._rows_of(table, ids := self.token_ids(token_ids))
        for slot, run in self._adapter_runs:
            for _, down, up in self._loaded.adapters[slot].get((table, True), ()):
                rows[run].addmm_(down.index_select(1, ids[run]).T, up.T)
        return rows if scale == 1 else rows * scale

    def embed_ngrams(self, table: Matrix, hashing: NgramHash, layer: CacheLayer, batch: Batch) -> Tensor:
        # The state holds each id plus 1, so that 0 is no token.
        ids = self._windows(self.token_ids(batch.token_ids)[:, None].float() + 1, layer, batch).flatten(1).long() - 1
        hashes, has_ended = [ids[:, -1] * hashing.multipliers[0]], torch.zeros_like(ids[:, -1], dtype=torch.bool)
        for earlier, multiplier in zip(ids.T.flip(0)[1:], hashing.multipliers[1:], strict=True):
            has_ended |= (earlier < 0) | (earlier == hashing.boundary_id)
            hashes.append(hashes[-1] ^ earlier.masked_fill(has_ended, hashing.boundary_id) * multiplier)
        sizes = self._upload(np.array(hashing.sizes, np.int64))
        by_head = torch.stack(hashes[1:], dim=1).repeat_interleave(len(sizes) // len(hashes[1:]), dim=1)
        return self._rows_of(table, (by_head % sizes + sizes.cumsum(0) - sizes).flatten().int()).view(len(ids), -1)

    def _windows(self, x: Tensor, layer: CacheLayer, batch: Batch) -> Tensor:
        assert layer.history is not None
        return recurrence.windows(x, self._loaded.states[layer.history].inputs, batch, self._loaded.device)

    def _rows_of(self, table: Matrix, ids: Tensor) -> Tensor:
        return self._weights[table].index_select(0, ids)

    def gather(self, x: Tensor, rows: Indices) -> Tensor:
        chosen = self.indices(rows)
        return x.index_select(0, chosen.flatten()).view(len(chosen), -1)

    def columns(self, x: Tensor, runs: tuple[range, ...]) -> Tensor:
        if runs not in self._loaded.columns:
            self._loaded.columns[runs] = self._upload(np.array([*itertools.chain(*runs)]))
        return x.index_select(1, self._loaded.columns[runs])

    def overlay(self, x: Tensor, features: Floats, chosen: Indices, *, adds: bool = False) -> None:
        if len(rows := chosen[: self._rows].nonzero()[0]):
            (x.index_add_ if adds else x.index_copy_)(0, self._upload(rows), self.array(features[rows]))

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        self._loaded.progress.advance()
        out = self._matmul(x, weights)
        for slot, rows in self._adapter_runs:
            for first, down, up in self._loaded.adapters[slot].get((weights, False), ()):
                out[rows, first : first + len(up)].addmm_(x[rows] @ down.T, up.T)
        return out

    def _matmul(self, x: Tensor, weights: Matrix) -> Tensor:
        return functional.linear(x, self._weights[weights], self._optional(weights.bias))

    def _optional(self, weight: Vector | None) -> Tensor | None:
        return self._weights[weight] if weight else None

    @functools.cached_property
    def _adapter_runs(self) -> list[tuple[int, slice]]:
        return adapter_runs(self._adapter_slots, self._rows)

    def route(self, logits: Tensor, top_k: int, *, renormalizes: bool, scales: Vector | None = None) -> Tensor:
        weights, chosen = logits.softmax(-1, dtype=torch.float32).topk(top_k)
        if renormalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        return torch.cat([weights * self._weights[scales].take(chosen) if scales else weights, chosen], dim=1)

    def route_by_sigmoid(self, logits: Tensor, top_k: int, rule: SigmoidRouting) -> Tensor:
        sigmoids = logits.float().sigmoid()
        scores = sigmoids + self._weights[rule.bias] if rule.bias else sigmoids
        if rule.top_groups < rule.groups:
            grouped = scores.view(len(scores), rule.groups, -1)
            totals = grouped.topk(2).values.sum(-1)
            penalties = torch.full_like(totals, -torch.inf).scatter(1, totals.topk(rule.top_groups).indices, 0.0)
            scores = (grouped + penalties[..., None]).flatten(1)
        weights = sigmoids.gather(1, chosen := scores.topk(top_k).indices)
        if rule.renormalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + rule.eps)
        return torch.cat([weights * rule.scale, chosen], dim=1)

    def experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        (weights, chosen), out = routes.chunk(2, dim=1), torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.int().flatten().tolist())):
            self._loaded.progress.advance()
            rows, places = torch.where(chosen == expert)
            inner = self._activated(self._matmul(x[rows], experts.up[expert]), experts)
            out[rows] += self._matmul(inner, experts.down[expert]) * weights[rows, places, None]
        return out.to(x.dtype)

    def _activated(self, x: Tensor, experts: Experts) -> Tensor:
        if not isinstance(kind := experts.activation, ClampedGate):
            return self.activate(x, kind, gated=experts.is_gated)
        gates, values = x[:, ::2].clamp(max=kind.limit), x[:, 1::2].clamp(-kind.limit, kind.limit)
        return (values + 1) * gates * torch.sigmoid(kind.steepness * gates)

    def add(self, residual: Tensor, update: Tensor) -> None:
        residual += update

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        runs = torch.unflatten(residual.float(), -1, (-1, norm.groups, norm.weight.size // norm.groups))
        normed = (functional.layer_norm if norm.centered else functional.rms_norm)(runs, runs.shape[-1:], eps=norm.eps)
        normed = normed.flatten(-2) * self._weights[norm.weight]
        return (normed + self._weights[norm.bias] if norm.bias else normed).flatten(-2).to(residual.dtype)

    def gated_linear(self, x: Tensor, weights: Matrix, kind: Activation) -> Tensor:
        return self.activate(self.linear(x, weights), kind, gated=True)

    def activated_linear(self, x: Tensor, weights: Matrix, kind: Activation) -> Tensor:
        return self.activate(self.linear(x, weights), kind)

    def activate(self, x: Tensor, kind: Activation, *, gated: bool = False) -> Tensor:
        if not gated:
            return _ACTIVATIONS[kind](x)
        gate, up = x.chunk(2, dim=-1)
        return _ACTIVATIONS[kind](gate) * up

    def gate(self, x: Tensor, kind: Activation, values: Tensor) -> Tensor:
        return _ACTIVATIONS[kind](x) * values

    def mix_streams(self, logits: Tensor, streams: Tensor, count: int) -> Tensor:
        return (logits.sigmoid() * streams).view(len(streams), count, -1).sum(1)

    def add_to_streams(self, streams: Tensor, logits: Tensor, update: Tensor) -> None:
        streams.view(*logits.shape, -1).addcmul_(logits.sigmoid()[..., None], update[:, None], value=2)

    def gate_by_match(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        rows, width = values.shape
        matches = (queries.float() * keys).view(rows, -1, width).sum(2, keepdim=True) * width**-0.5
        gates = torch.sigmoid(matches.sign() * matches.abs().clamp(min=1e-6).sqrt())
        return (gates * values[:, None]).flatten(1).to(values.dtype)

    def scale(self, x: Tensor, factor: Vector) -> None:
        x *= self._weights[factor]

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap) + 0 * x)  # an infinity is a fault, and the sampler must still see one

    def rotary_angles(self, positions: Indices, rotary: Rotary, is_long: Indices | None = None) -> Tensor:
        if rotary not in self._loaded.rotaries:
            both = np.array([rotary.frequencies, rotary.long_frequencies or rotary.frequencies], np.float32)
            self._loaded.rotaries[rotary] = self._upload(np.array(rotary.axes)), self._upload(both)
        axes, choices = self._loaded.rotaries[rotary]
        frequencies = choices[0]
        if rotary.long_frequencies and is_long is not None:
            frequencies = choices.index_select(0, self.indices(is_long))
        places = self.indices(positions)
        angles = places.index_select(1, axes) * frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=-1) * rotary.amplitude
        if not rotary.query_growth:
            return table
        return torch.cat([table, 1 + rotary.query_growth * (places[:, :1] // rotary.query_period).log1p()], dim=-1)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: CacheLayer, batch: Batch, norms: tuple[Norm, ...] = ()
    ) -> Tensor:
        parts = list(self._heads_of(qkv, layer))
        for at, norm in enumerate(norms):
            parts[at] = self.add_norm(parts[at], None, norm)
        if not layer.is_borrowed:
            slots, stored = self.indices(batch.slots[layer.group]), self._loaded.caches[layer.group][1][layer.index]
            stored[:, slots // BLOCK_TOKENS, slots % BLOCK_TOKENS] = torch.stack([_rotated(parts[1], angles), parts[2]])
        queries = _rotated(parts[0], angles).flatten(1)
        return queries if angles is None or angles.shape[1] % 2 == 0 else (queries * angles[:, -1:]).to(qkv.dtype)

    def _heads_of(self, qkv: Tensor, layer: CacheLayer) -> Sequence[Tensor]:
        """Splits `qkv` into query, key and value heads. A layer with a borrowed cache has only queries."""
        spec = self._loaded.caches[layer.group][0]
        cuts = [] if layer.is_borrowed else [-2 * spec.kv_heads, -spec.kv_heads]
        return qkv.view(len(qkv), -1, spec.head_dim).tensor_split(cuts, dim=1)

    def attention(
        self,
        queries: Tensor,
        layer: CacheLayer,
        batch: Batch,
        scale: float,
        soft_cap: float = 0,
        *,
        sinks: Vector | None = None,
        is_bidirectional: bool = False,
    ) -> Tensor:
        spec, cache = self._loaded.caches[layer.group]
        heads = queries.reshape(len(queries), -1, spec.key_dim)
        outputs: list[Tensor] = []
        while (start := int(batch.row_starts[len(outputs)])) < len(queries):
            self._loaded.progress.advance()
            sequence = len(outputs)
            rows, length = heads[start : batch.row_starts[sequence + 1]], int(batch.context_lengths[sequence])
            window = spec.window or length
            positions = torch.arange(max(length - len(rows) + 1 - window, 0), length, device=queries.device)
            blocks = self._upload(batch.block_tables[layer.group, sequence])
            stored = cache[layer.index][:, blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS]
            keys, values = stored[0], stored[-1, ..., : spec.head_dim]
            own = positions[-len(rows) :, None]
            ends = self._upload(batch.visible_ends[start : start + len(rows), None]) if is_bidirectional else own + 1
            visible = (positions < ends) & (own - positions < window)
            outputs.append(_attend(rows, keys, values, visible, scale, soft_cap, self._optional(sinks)))
        return torch.cat(outputs)

    def encoder_attention(self, qkv: Tensor, angles: Tensor | None, rule: Bidirectional, batch: Batch) -> Tensor:
        cuts = [-2 * rule.kv_heads, -rule.kv_heads]
        parts = list(qkv.view(len(qkv), -1, rule.head_dim).tensor_split(cuts, dim=1))
        for at, norm in enumerate(rule.norms):
            parts[at] = TorchOps.add_norm(self, parts[at], None, norm)
        queries, keys, values = _rotated(parts[0], angles), _rotated(parts[1], angles), parts[2]
        starts = batch.row_starts[: batch.count_sequences(len(qkv)) + 1]
        owners, outputs = self._upload(np.repeat(np.arange(len(starts) - 1), np.diff(starts))), []
        by_distance = None
        if rule.bias:
            table = self._weights[rule.bias.table].view(queries.shape[1], -1).to(qkv.dtype)
            by_distance = table[:, self._upload(np.array(rule.bias.buckets))]
        for rows in _packs(starts.tolist()):
            self._loaded.progress.advance()
            mask = _encoder_mask(owners[rows], rule.reach, by_distance)
            outputs.append(_attend(queries[rows], keys[rows], values[rows], mask, rule.scale))
        return torch.cat(outputs)

    def sparse_attention(
        self,
        queries: Tensor,
        projected: Tensor,
        angles: Tensor,
        norms: tuple[Norm, Norm],
        layer: CacheLayer,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        (spec, cache), lengths = (
            self._loaded.caches[layer.group],
            batch.context_lengths[: batch.count_sequences(len(queries))],
        )
        index, pooled = spec.index, self._loaded.pooled_keys[layer.group][layer.index]
        assert index
        self._store_pooled_keys(projected[:, -index.dim :], angles, norms[1], layer, batch)
        if lengths.max(initial=0) // index.group_tokens <= index.top_k:
            return self.attention(queries, layer, batch, scale)
        normed = self.add_norm(projected[:, : -index.dim].contiguous(), None, norms[0])
        index_queries, outputs = _rotated(normed.view(len(normed), -1, index.dim), angles), []
        ends = self.indices(batch.positions) + 1
        for sequence, length in enumerate(lengths.tolist()):
            blocks = self._upload(batch.block_tables[layer.group, sequence, : blocks_for(length)])
            keys, (first, end) = pooled[blocks].flatten(0, 1), batch.row_starts[sequence : sequence + 2]
            for start in range(first, end, sparse.SLICE_ROWS):
                self._loaded.progress.advance()
                rows = slice(start, min(start + sparse.SLICE_ROWS, end))
                chosen = sparse.chosen_tokens(index_queries[rows], keys, ends[rows], index)
                outputs.append(sparse.attend(queries[rows], cache[layer.index], blocks, chosen, scale))
        return torch.cat(outputs)

    def _store_pooled_keys(self, keys: Tensor, angles: Tensor, norm: Norm, layer: CacheLayer, batch: Batch) -> None:
        windows = self._windows(torch.hstack([keys.float(), angles]), layer, batch)
        (rows, dim), tokens = keys.shape, windows.shape[1]
        means = self.add_norm(windows[..., :dim].mean(1).to(keys.dtype), None, norm)
        rotated = _rotated(means[:, None], windows[:, 0, dim:])[:, 0]
        last_rows = np.flatnonzero((batch.slots[layer.group, :rows] + 1) % tokens == 0)
        slots, pooled = self._upload(batch.slots[layer.group, last_rows]), self._loaded.pooled_keys[layer.group]
        pooled[layer.index, slots // BLOCK_TOKENS, slots % BLOCK_TOKENS // tokens] = rotated[self._upload(last_rows)]

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        angles: Tensor,
        rule: Latents,
        layer: CacheLayer,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        def rotated(x: Tensor) -> Tensor:
            return _rotated(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1) if rule.is_interleaved else x, angles)

        def by_head(x: Tensor, matrices: Tensor) -> Tensor:
            return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)

        assert rule.up.absorbed
        (heads, key_dim), rank = rule.up.absorbed, rule.up.inputs
        keys, values = self._weights[rule.up].view(heads, -1, rank).tensor_split([key_dim], dim=1)
        normed = self.add_norm(latents[:, :rank].contiguous(), None, rule.norm)
        self._store_latents(torch.hstack([normed, rotated(latents[:, None, rank:])[:, 0]]), layer, batch)
        plain, turning = queries.view(len(queries), heads, -1).tensor_split([key_dim], dim=2)
        absorbed = torch.cat([by_head(plain, keys), rotated(turning)], dim=2).flatten(1)
        mixed = self.attention(absorbed, layer, batch, scale)
        return by_head(mixed.view(len(mixed), heads, rank), values.mT).flatten(1)

    def _store_latents(self, latents: Tensor, layer: CacheLayer, batch: Batch) -> None:
        slots, stored = self.indices(batch.slots[layer.group]), self._loaded.caches[layer.group][1][layer.index]
        stored[0, slots // BLOCK_TOKENS, slots % BLOCK_TOKENS, 0] = latents

    def convolve(
        self,
        x: Tensor,
        weights: Vector,
        layer: CacheLayer,
        batch: Batch,
        *,
        bias: Vector | None = None,
        first: int = 0,
        dilation: int = 1,
    ) -> Tensor:
        channels = x[:, first : first + self._loaded.states[layer.index].spec.channels]
        return self._convolve(channels, weights, bias, layer, batch, activates=True, dilation=dilation)

    def gated_convolve(
        self, x: Tensor, weights: Vector, layer: CacheLayer, batch: Batch, *, bias: Vector | None = None
    ) -> Tensor:
        before, after, inputs = x.chunk(3, dim=1)
        return after * self._convolve(before * inputs, weights, bias, layer, batch, activates=False)

    def _convolve(
        self,
        x: Tensor,
        weights: Vector,
        bias: Vector | None,
        layer: CacheLayer,
        batch: Batch,
        *,
        activates: bool,
        dilation: int = 1,
    ) -> Tensor:
        sums = recurrence.convolve(x, self._weights[weights], self._loaded.states[layer.index].inputs, batch, dilation)
        sums = sums + self._weights[bias] if bias else sums
        return (functional.silu(sums) if activates else sums).to(x.dtype)

    def selective_scan(self, xbc: Tensor, projected: Tensor, rule: Scan, layer: CacheLayer, batch: Batch) -> Tensor:
        spec, _, slots = self._loaded.states[layer.index]
        inputs = xbc, projected, self._weights[rule.a_log], self._weights[rule.dt_bias], self._weights[rule.skips]
        return recurrence.selective_scan(inputs, rule.step_range, spec, slots, batch)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, a_log: Vector, dt_bias: Vector, layer: CacheLayer, batch: Batch
    ) -> Tensor:
        (spec, _, matrices), weights = self._loaded.states[layer.index], self._weights
        return recurrence.delta_rule(qkv, gates, weights[a_log], weights[dt_bias], spec, matrices, batch)

    def dense_attention(self, qkv: Tensor, angles: Tensor | None, heads: int, spans: Sequence[int]) -> Tensor:
        queries, keys, values = qkv.view(len(qkv), 3, heads, -1).unbind(1)
        queries, keys, scale = _rotated(queries, angles), _rotated(keys, angles), keys.shape[-1] ** -0.5
        outputs, start = [], 0
        for span, equal in itertools.groupby(spans):  # an image's windows attend in one call, and not in hundreds
            rows = slice(start, start := start + span * len(list(equal)))
            q, k, v = (torch.unflatten(each[rows], 0, (-1, span)).transpose(1, 2) for each in (queries, keys, values))
            mixed = functional.scaled_dot_product_attention(q, k, v, scale=scale)
            outputs.append(mixed.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(outputs)
