"""All of a model's weights in one allocation, which the next worker takes over if its checksum is still right."""

import math
import os
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.memory.keeper import Keeper
from outlast.backends.weights import Matrix, Weight
from outlast.common.sizes import round_up

_ALIGNMENT = 256
_TENSORS_PER_PART = 4  # at most: words, groups, an order and input scales
_CHECKSUM_BYTES, _IDENTITY_BYTES = 8, 32


class WeightMemory:
    """Every worker asks for the same tensors in the same order, and so finds each where the last one put it."""

    def __init__(self, gpu: Gpu, keeper: Keeper, weights: Sequence[Weight], weight_bytes: int) -> None:
        padding = _ALIGNMENT * _TENSORS_PER_PART * sum(len(weight.parts) for weight in weights)
        size, form = round_up(weight_bytes + padding, _ALIGNMENT), xxhash.xxh3_128_hexdigest(repr(weights).encode())
        has_matrices = any(isinstance(weight, Matrix) for weight in weights)  # transformers' code holds its own
        self._region = region = keeper.region("weights", f"{form} {size}", size) if has_matrices else None
        self._memory = region.memory if region else torch.empty(size, dtype=torch.uint8, device=gpu.place)
        self._gpu, self._used = gpu, 0
        notes = os.pread(region.notes_fd, _CHECKSUM_BYTES + _IDENTITY_BYTES, 0) if region else b""
        self._checksum = notes[:_CHECKSUM_BYTES]
        self.identity = notes[_CHECKSUM_BYTES:] if notes and self.is_intact else b""  # empty if it must be loaded
        if not self.identity:
            self._memory.zero_()

    @property
    def is_kept(self) -> bool:
        return self._region is not None

    @property
    def is_intact(self) -> bool:
        return self._checksum == self._sum()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The next tensor. It is all zeros unless it was inherited."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += round_up(size, _ALIGNMENT)
        return self._memory[start : start + size].view(dtype).view(*shape)

    def seal(self, identity: bytes) -> None:
        self._checksum, self.identity = self._sum(), identity
        if self._region:
            os.pwrite(self._region.notes_fd, self._checksum + identity, 0)

    def _sum(self) -> bytes:
        [[total]] = self._gpu.download(self._memory.view(torch.int64).sum(0, keepdim=True))()
        return int(total).to_bytes(_CHECKSUM_BYTES, signed=True)
