"""Each operation in plain PyTorch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import Batch, CacheLayer, CacheSpec, Floats, Indices
from outlast.backends.protocol import Activation, Rotary
from outlast.backends.torch.device import Device
from outlast.backends.weights import Matrix, Norm, Weight
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.progress import ProgressPage

MAX_DRAWS = 1 << 20  # in a step, which has at most one for each row

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@dataclass
class Resident:
    """What the backend has loaded. A cache is [layers, keys and values, blocks, tokens, kv_heads, head_dim]."""

    device: Device
    dtype: torch.dtype
    progress: ProgressPage
    drawn: Tensor  # the tokens of the last step's draws
    weights: dict[Weight, Tensor] = field(default_factory=dict)
    caches: list[tuple[CacheSpec, Tensor]] = field(default_factory=list)
    adapters: dict[int, dict[Matrix, list[tuple[int, Tensor, Tensor]]]] = field(default_factory=dict)
    rotaries: dict[Rotary, tuple[Tensor, Tensor]] = field(default_factory=dict)  # axes and frequencies


def _rotated(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads[..., : angles.shape[-1]].chunk(2, dim=-1)
    rest = heads[..., angles.shape[-1] :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float, cap: float) -> Tensor:
    """Each is [tokens, heads, head_dim]."""
    queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    if cap and visible is not None:
        keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], dim=1) for part in (keys, values))
        scores = cap * torch.tanh((queries @ keys.mT).float() * (scale / cap))
        mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(values.dtype) @ values
    else:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)


class TorchOps:
    """For one run over the first `rows` rows of the step's buffers, or for a tower over all that it is given."""

    def __init__(self, resident: Resident, rows: int | None = None, adapter_slots: Indices | None = None) -> None:
        self._resident, self._weights, self._upload = resident, resident.weights, resident.device.upload
        self._rows, self._adapter_slots = rows, adapter_slots

    def _indices(self, buffer: Indices) -> Tensor:
        return self._upload(buffer[: self._rows])

    def _token_ids(self, buffer: Indices) -> Tensor:
        ids = self._indices(buffer)
        return torch.where(ids < 0, self._resident.drawn.index_select(0, (~ids).clamp(min=0)), ids)

    def array(self, values: Floats) -> Tensor:
        return self._upload(values).to(self._resident.dtype)

    def values(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Tensor:
        rows = self._rows_of(table, self._token_ids(token_ids))
        return rows if scale == 1 else rows * scale

    def _rows_of(self, table: Matrix, ids: Tensor) -> Tensor:
        return self._weights[table].index_select(0, ids)

    def gather(self, x: Tensor, rows: Indices) -> Tensor:
        chosen = self._indices(rows)
        return x.index_select(0, chosen.flatten()).view(len(chosen), -1)

    def overlay(self, x: Tensor, replacements: Floats, chosen: Indices) -> None:
        if len(rows := chosen[: self._rows].nonzero()[0]):
            x.index_copy_(0, self._upload(rows), self.array(replacements[rows]))

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        self._resident.progress.advance()
        out = self._product(x, weights)
        for slot, rows in self._adapter_runs:
            for first, down, up in self._resident.adapters[slot].get(weights, ()):
                out[rows, first : first + len(up)].addmm_(x[rows] @ down.T, up.T)
        return out

    def _product(self, x: Tensor, weights: Matrix) -> Tensor:
        return functional.linear(x, self._weights[weights], self._bias(weights))

    def _bias(self, weights: Matrix) -> Tensor | None:
        return self._weights[weights.bias] if weights.bias else None

    @functools.cached_property
    def _adapter_runs(self) -> list[tuple[int, slice]]:
        """The scheduler puts rows with the same adapter side by side."""
        if self._adapter_slots is None:
            return []
        slots = self._adapter_slots[: self._rows]
        cuts = [0, *(np.flatnonzero(np.diff(slots)) + 1).tolist(), len(slots)]
        return [(int(slots[start]), slice(start, end)) for start, end in itertools.pairwise(cuts) if slots[start]]

    def add(self, residual: Tensor, update: Tensor) -> None:
        residual += update

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        shape, weight = (norm.weight.size,), self._weights[norm.weight]
        normed = (functional.layer_norm if norm.centered else functional.rms_norm)(
            residual.float(), shape, weight, eps=norm.eps
        )
        return (normed + self._weights[norm.bias] if norm.bias else normed).to(residual.dtype)

    def activate(self, x: Tensor, kind: Activation, *, gated: bool = False) -> Tensor:
        if not gated:
            return _ACTIVATIONS[kind](x)
        gate, up = x.chunk(2, dim=-1)
        return _ACTIVATIONS[kind](gate) * up

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap) + 0 * x)  # an infinity is a fault, and the sampler must still see one

    def rotary_angles(self, positions: Indices, rotary: Rotary) -> Tensor:
        if rotary not in self._resident.rotaries:
            constants = np.array(rotary.axes), np.array(rotary.frequencies, np.float32)
            self._resident.rotaries[rotary] = self._upload(constants[0]), self._upload(constants[1])
        axes, frequencies = self._resident.rotaries[rotary]
        angles = self._indices(positions).index_select(1, axes) * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * rotary.amplitude

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        layer: CacheLayer,
        batch: Batch,
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        spec, cache = self._resident.caches[layer.group]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.tensor_split([-2 * spec.kv_heads, -spec.kv_heads], dim=1)
        if norms:
            queries, keys = self.add_norm(queries, None, norms[0]), self.add_norm(keys, None, norms[1])
        slots, stored = self._indices(batch.slots[layer.group]), cache[layer.index]
        stored[:, slots // BLOCK_TOKENS, slots % BLOCK_TOKENS] = torch.stack([_rotated(keys, angles), values])
        return _rotated(queries, angles).flatten(1)

    def attention(self, queries: Tensor, layer: CacheLayer, batch: Batch, scale: float, soft_cap: float = 0) -> Tensor:
        spec, cache = self._resident.caches[layer.group]
        heads = queries.reshape(len(queries), -1, spec.head_dim)
        outputs: list[Tensor] = []
        while (start := int(batch.row_starts[len(outputs)])) < len(queries):
            self._resident.progress.advance()
            sequence = len(outputs)
            rows, length = heads[start : batch.row_starts[sequence + 1]], int(batch.context_lengths[sequence])
            window = spec.window or length
            positions = torch.arange(max(length - len(rows) + 1 - window, 0), length, device=queries.device)
            blocks = self._upload(batch.block_tables[layer.group, sequence])
            keys, values = cache[layer.index][:, blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS]
            behind = positions[-len(rows) :, None] - positions
            outputs.append(_attend(rows, keys, values, (behind >= 0) & (behind < window), scale, soft_cap))
        return torch.cat(outputs)

    def dense_attention(self, qkv: Tensor, angles: Tensor | None, heads: int, spans: Sequence[int]) -> Tensor:
        queries, keys, values = qkv.view(len(qkv), 3, heads, -1).unbind(1)
        queries, keys, scale = _rotated(queries, angles), _rotated(keys, angles), keys.shape[-1] ** -0.5
        parts = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(spans, initial=0)))
        return torch.cat([_attend(queries[part], keys[part], values[part], None, scale, 0) for part in parts])
