"""A KV cache in int8, with a scale for each token and head.

Keys have outliers in a few fixed dimensions, which would take most of the range. So they are stored after a Hadamard
transform, which spreads each over its block and changes no dot product.
"""

import dataclasses
import functools
import math
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor

_WIDEST_BLOCK = 64


def hadamard_block(dim: int) -> int:
    return math.gcd(dim, _WIDEST_BLOCK)


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """It is its own inverse."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device) / math.sqrt(size)


def _with_keys_rotated(both: Tensor) -> Tensor:
    size = hadamard_block(both.shape[-1])
    keys = (torch.unflatten(both[0], -1, (-1, size)) @ _hadamard(size, both.device)).flatten(-2)
    return torch.stack([keys, both[1]])


@dataclasses.dataclass(frozen=True)
class Int8Cache:
    """It is indexed as a tensor of floats would be: first by layer, and then with both keys and values at once."""

    levels: Tensor  # [layers, keys and values, blocks, tokens, kv_heads, head_dim]
    scales: Tensor  # the same, with a last dimension of 1
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.levels)

    @overload
    def __getitem__(self, at: int) -> "Int8Cache": ...
    @overload
    def __getitem__(self, at: slice | tuple[Any, ...]) -> Tensor: ...
    def __getitem__(self, at: int | slice | tuple[Any, ...]) -> "Int8Cache | Tensor":
        if isinstance(at, int):
            return Int8Cache(self.levels[at], self.scales[at], self.dtype)
        return _with_keys_rotated(self.levels[at] * self.scales[at]).to(self.dtype)

    def __setitem__(self, at: slice | tuple[Any, ...], both: Tensor) -> None:
        rotated = _with_keys_rotated(both.float())
        self.scales[at] = scales = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        self.levels[at] = (rotated / scales).round().to(torch.int8)


Cache: TypeAlias = Tensor | Int8Cache


def stored_parts(cache: Cache) -> tuple[Tensor, Tensor | None]:
    """What a kernel takes: the numbers, and any scales."""
    return (cache.levels, cache.scales) if isinstance(cache, Int8Cache) else (cache, None)
