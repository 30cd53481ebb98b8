"""Each operation in plain PyTorch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import Batch, CacheLayer, CacheSpec, Floats, Indices
from outlast.backends.protocol import Activation, Rotary
from outlast.backends.weights import Matrix, Norm, Weight
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.progress import ProgressPage

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@dataclass
class Resident:
    """What the backend has loaded. A cache is [layers, keys and values, blocks, tokens, kv_heads, head_dim]."""

    dtype: torch.dtype
    progress: ProgressPage
    weights: dict[Weight, Tensor] = field(default_factory=dict)
    caches: list[tuple[CacheSpec, Tensor]] = field(default_factory=list)
    adapters: dict[int, dict[Matrix, list[tuple[int, Tensor, Tensor]]]] = field(default_factory=dict)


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
        self._resident, self._weights = resident, resident.weights
        self._rows, self._adapter_slots = rows, adapter_slots

    def _indices(self, buffer: Indices) -> Tensor:
        return torch.from_numpy(buffer[: self._rows]).long()

    def array(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=self._resident.dtype)

    def values(self, x: Tensor) -> Floats:
        return x.float().numpy()

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Tensor:
        return self._weights[table][self._indices(token_ids)] * scale

    def gather(self, x: Tensor, rows: Indices) -> Tensor:
        return x[self._indices(rows)].flatten(1)

    def overlay(self, x: Tensor, replacements: Floats, chosen: Indices) -> None:
        rows = chosen[: self._rows].nonzero()[0]
        x[torch.from_numpy(rows)] = self.array(replacements[rows])

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        self._resident.progress.advance()
        bias = self._weights[weights.bias].to(x.dtype) if weights.bias else None
        out = functional.linear(x, self._weights[weights], bias)
        if self._adapter_slots is not None:
            for slot, adapter in self._resident.adapters.items():
                rows = self._indices(self._adapter_slots) == slot
                for first, down, up in adapter.get(weights, ()):
                    out[rows, first : first + len(up)] += x[rows] @ down.T @ up.T
        return out

    def add(self, residual: Tensor, update: Tensor) -> None:
        residual += update

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        x = residual.float()
        centered = x - x.mean(-1, keepdim=True) if norm.centered else x
        normed = functional.rms_norm(centered, (norm.weight.size,), self._weights[norm.weight], norm.eps)
        return (normed + self._weights[norm.bias] if norm.bias else normed).to(residual.dtype)

    def activate(self, x: Tensor, kind: Activation, *, gated: bool = False) -> Tensor:
        if not gated:
            return _ACTIVATIONS[kind](x)
        gate, up = x.chunk(2, dim=-1)
        return _ACTIVATIONS[kind](gate) * up

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap) + 0 * x)  # an infinity is a fault, and the sampler must still see one

    def rotary_angles(self, positions: Indices, rotary: Rotary) -> Tensor:
        angles = self._indices(positions)[:, list(rotary.axes)].float() * torch.tensor(rotary.frequencies).float()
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
            positions = torch.arange(max(length - len(rows) + 1 - window, 0), length)
            blocks = torch.from_numpy(batch.block_tables[layer.group, sequence]).long()
            keys, values = cache[layer.index][:, blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS]
            behind = positions[-len(rows) :, None] - positions
            outputs.append(_attend(rows, keys, values, (behind >= 0) & (behind < window), scale, soft_cap))
        return torch.cat(outputs)

    def dense_attention(self, qkv: Tensor, angles: Tensor | None, heads: int, spans: Sequence[int]) -> Tensor:
        queries, keys, values = qkv.view(len(qkv), 3, heads, -1).unbind(1)
        queries, keys, scale = _rotated(queries, angles), _rotated(keys, angles), keys.shape[-1] ** -0.5
        parts = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(spans, initial=0)))
        return torch.cat([_attend(queries[part], keys[part], values[part], None, scale, 0) for part in parts])
