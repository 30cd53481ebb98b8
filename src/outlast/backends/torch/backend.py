"""The PyTorch `Backend`. Its weights and cache end with the worker."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from outlast.backends.batch import CacheGroup, Floats, Indices
from outlast.backends.protocol import Draw, Drawn, Ops
from outlast.backends.torch.ops import Resident, TorchOps
from outlast.backends.torch.sampling import sample_row
from outlast.backends.weights import LowRank, Matrix, Segment, Weight, WeightReader
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.progress import ProgressPage


def _block_shape(group: CacheGroup) -> tuple[int, ...]:
    return group.layers, 2, BLOCK_TOKENS, group.spec.kv_heads, group.spec.head_dim


def _float_rows(reader: WeightReader, segment: Segment) -> Iterator[tuple[int, Floats]]:
    matrix, _, quantized = segment
    if not quantized:
        yield from reader.read(matrix)
        return
    places = np.argsort(reader.input_order(matrix)) if quantized.permuted else np.arange(matrix.inputs)
    groups = places // quantized.group
    for first_row, (values, zeros, scales) in reader.read_integers(matrix):
        yield first_row, (values.astype(np.float32) - zeros[:, groups]) * scales[:, groups]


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
        self._resident = Resident(getattr(torch, "float32" if dtype == "auto" else dtype), progress)
        self._dtype = self._resident.dtype
        self.description = f"PyTorch in {self._dtype}, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int:
        return sum(weight.size * (self._dtype.itemsize if isinstance(weight, Matrix) else 4) for weight in weights)

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        """A quantized checkpoint is expanded. Vectors stay float32: 16 bits would round a norm's 1 + weight away."""
        for weight in weights:
            if not isinstance(weight, Matrix):
                self._resident.weights[weight] = torch.cat([torch.tensor(part) for _, part in reader.read(weight)])
                continue
            tensor = self._resident.weights[weight] = torch.empty(weight.outputs, weight.inputs, dtype=self._dtype)
            for segment in reader.segments(weight):
                for first_row, rows in _float_rows(reader, segment):
                    tensor.narrow(0, segment.first_output + first_row, len(rows)).copy_(torch.from_numpy(rows))

    def load_adapter(self, slot: int, terms: Sequence[LowRank]) -> None:
        adapter = self._resident.adapters[slot] = {}
        for matrix, first_output, *factors in terms:
            down, up = (torch.tensor(factor, dtype=self._dtype) for factor in factors)
            adapter.setdefault(matrix, []).append((first_output, down, up))

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        return max(math.prod(_block_shape(group)) for group in groups) * self._dtype.itemsize

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> None:
        pool = torch.empty(blocks, self.cache_block_bytes(groups) // self._dtype.itemsize, dtype=self._dtype)
        for group in groups:
            shape = _block_shape(group)
            self._resident.caches.append((group.spec, pool[:, : math.prod(shape)].view(blocks, *shape).movedim(0, 2)))

    def record(self, function: Callable[[Ops[Tensor]], Tensor], adapter_slots: Indices | None = None) -> EagerRecording:
        return EagerRecording(lambda rows: function(TorchOps(self._resident, rows, adapter_slots)))

    def tower_ops(self) -> TorchOps:
        return TorchOps(self._resident)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[Drawn]:
        return [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]
