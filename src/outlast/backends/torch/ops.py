"""Each operation in plain PyTorch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import Batch, CacheLayer, Indices
from outlast.backends.weights import Matrix, Vector, Weight
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.progress import ProgressPage


class TorchOps:
    """For one run over `rows` rows. A cache is [layers, keys and values, slots, kv_heads, head_dim]."""

    def __init__(
        self, weights: Mapping[Weight, Tensor], caches: Sequence[Tensor], progress: ProgressPage, rows: int
    ) -> None:
        self._weights, self._caches, self._progress, self._rows = weights, caches, progress, rows

    def _indices(self, buffer: Indices) -> Tensor:
        return torch.from_numpy(buffer[: self._rows]).long()

    def embed(self, table: Matrix, token_ids: Indices) -> Tensor:
        return self._weights[table][self._indices(token_ids)]

    def gather(self, x: Tensor, rows: Indices) -> Tensor:
        return x[self._indices(rows)]

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        self._progress.advance()
        bias = self._weights[weights.bias] if weights.bias else None
        return functional.linear(x, self._weights[weights], bias)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Vector, eps: float) -> Tensor:
        if update is not None:
            residual += update
        normed = functional.rms_norm(residual.float(), (weight.size,), eps=eps)
        return normed.to(residual.dtype) * self._weights[weight]

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotary_angles(self, positions: Indices, frequencies: NDArray[np.float32]) -> Tensor:
        angles = torch.outer(self._indices(positions).float(), torch.from_numpy(frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def rotate_and_store(self, qkv: Tensor, angles: Tensor, layer: CacheLayer, batch: Batch) -> Tensor:
        keys, values = self._caches[layer.group][layer.index]
        _, kv_heads, head_dim = keys.shape
        heads = qkv.view(self._rows, -1, head_dim)
        cos, sin = angles[:, None].chunk(2, dim=-1)
        first, second = heads[:, :-kv_heads].chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(qkv.dtype)
        slots = self._indices(batch.slots[layer.group])
        keys[slots], values[slots] = rotated[:, -kv_heads:], heads[:, -kv_heads:]
        return rotated[:, :-kv_heads].flatten(1)

    def attention(self, queries: Tensor, layer: CacheLayer, batch: Batch, scale: float) -> Tensor:
        cache = self._caches[layer.group][layer.index]
        outputs: list[Tensor] = []
        while (start := int(batch.row_starts[len(outputs)])) < self._rows:
            self._progress.advance()
            sequence = len(outputs)
            rows = queries.reshape(self._rows, -1, cache.shape[-1])[start : batch.row_starts[sequence + 1]]
            positions = torch.arange(int(batch.context_lengths[sequence]))
            blocks = torch.from_numpy(batch.block_tables[layer.group, sequence]).long()
            slots = blocks[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
            keys, values = cache[:, slots].transpose(1, 2)[:, None]
            visible = positions <= positions[-len(rows) :, None]
            mixed = functional.scaled_dot_product_attention(
                rows.transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)
