"""The PyTorch `Backend`. Its weights and cache end with the worker."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outlast.backends.batch import CacheGroup
from outlast.backends.protocol import Draw, Drawn, Ops
from outlast.backends.torch.ops import TorchOps
from outlast.backends.torch.sampling import sample_row
from outlast.backends.weights import Matrix, Weight, WeightReader
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.progress import ProgressPage


def _weight_shape(weight: Weight) -> tuple[int, ...]:
    return (weight.outputs, weight.inputs) if isinstance(weight, Matrix) else (weight.size,)


def _cache_shape(group: CacheGroup, blocks: int) -> tuple[int, ...]:
    return group.layers, 2, blocks * BLOCK_TOKENS, group.spec.kv_heads, group.spec.head_dim


class EagerRecording:
    """Runs the model's code afresh each time."""

    output: Tensor

    def __init__(self, compute: Callable[[int], Tensor]) -> None:
        self._compute = compute

    def run(self, rows: int) -> None:
        self.output = self._compute(rows)


class TorchBackend:
    def __init__(self, *, dtype: str, threads: int, progress: ProgressPage) -> None:
        torch.set_num_threads(threads)
        # Most processors compute float32 faster than either 16-bit type.
        self._dtype: torch.dtype = getattr(torch, "float32" if dtype == "auto" else dtype)
        self._progress = progress
        self._weights: dict[Weight, Tensor] = {}
        self._caches: list[Tensor] = []
        self.description = f"PyTorch in {self._dtype}, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight]) -> int:
        return sum(math.prod(_weight_shape(weight)) for weight in weights) * self._dtype.itemsize

    def load_weights(self, weights: Sequence[Weight], open_reader: Callable[[], WeightReader]) -> None:
        reader = open_reader()
        for weight in weights:
            tensor = self._weights[weight] = torch.empty(_weight_shape(weight), dtype=self._dtype)
            for first_row, rows in reader.read(weight):
                tensor[first_row : first_row + len(rows)] = torch.from_numpy(rows)

    def cache_block_bytes(self, group: CacheGroup) -> int:
        return math.prod(_cache_shape(group, 1)) * self._dtype.itemsize

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> list[None]:
        self._caches = [torch.empty(_cache_shape(group, blocks), dtype=self._dtype) for group in groups]
        return [None] * len(groups)

    def record(self, function: Callable[[Ops[Tensor]], Tensor], max_rows: int) -> EagerRecording:
        return EagerRecording(lambda rows: function(TorchOps(self._weights, self._caches, self._progress, rows)))

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Drawn]:
        return [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
