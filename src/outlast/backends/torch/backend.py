"""The PyTorch `Backend`. Its weights and cache end with the worker."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.backends.batch import Batch, CacheGroup, Indices, StateSpec
from outlast.backends.protocol import Ops, Recording, Sampled, SamplingFailure, SamplingRow, Traits
from outlast.backends.torch.device import Device, as_tensor
from outlast.backends.torch.ops import MAX_DRAWS, LayerStates, Resident, TorchOps
from outlast.backends.torch.sampling import sample_row
from outlast.backends.weights import LowRank, Matrix, Segment, Weight, WeightReader
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import ProgressPage


def _block_shape(group: CacheGroup) -> tuple[int, ...]:
    return group.layers, 2, BLOCK_TOKENS, group.spec.kv_heads, group.spec.head_dim


def _state_shapes(spec: StateSpec) -> tuple[tuple[int, ...], ...]:
    return (spec.taps - 1, spec.channels), (spec.value_heads, spec.key_dim, spec.value_dim)


def _float_rows(reader: WeightReader, segment: Segment) -> Iterator[tuple[int, NDArray[Any]]]:
    matrix, _, quantized, balanced = segment
    if not quantized:
        yield from reader.read_stored(matrix)
        return
    places = np.argsort(reader.input_order(matrix)) if quantized.permuted else np.arange(matrix.inputs)
    groups, input_scales = places // quantized.group, reader.input_scales(matrix) if balanced else np.float32(1)
    for first_row, (values, zeros, scales) in reader.read_integers(matrix):
        levels = np.array(quantized.table, "f")[values] if quantized.table else values.astype("f") - zeros[:, groups]
        yield first_row, levels * scales[:, groups] * input_scales


class EagerRecording:
    """Runs the model's code afresh each time."""

    output: Tensor

    def __init__(self, compute: Callable[[int], Tensor]) -> None:
        self._compute = compute

    def run(self, rows: int) -> None:
        self.output = self._compute(rows)


class TorchBackend:
    """On a CPU, overlapping gains nothing. It is done there too, so that the logic runs wherever the tests do."""

    traits = Traits(overlaps=True)

    def __init__(self, *, dtype: str, threads: int, progress: ProgressPage, device: Device | None = None) -> None:
        torch.set_num_threads(threads)
        self._device = device or Device("cpu")
        self._dtype: torch.dtype = getattr(torch, dtype)
        drawn = torch.zeros(MAX_DRAWS, dtype=torch.int32, device=self._device.place)
        self._resident = Resident(self._device, self._dtype, progress, drawn)
        self.description = f"PyTorch in {dtype}, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int:
        return sum(weight.size * (self._dtype.itemsize if isinstance(weight, Matrix) else 4) for weight in weights)

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        """A norm's vectors stay float32: 16 bits would round its 1 + weight away."""
        biases = {weight.bias for weight in weights if isinstance(weight, Matrix)}
        for weight in weights:
            if isinstance(weight, Matrix):
                self._load_matrix(weight, reader)
            else:
                values = as_tensor(np.concatenate([part for _, part in reader.read(weight)]))
                dtype = self._dtype if weight in biases else torch.float32
                self._resident.weights[weight] = values.to(self._device.place, dtype)

    def _load_matrix(self, matrix: Matrix, reader: WeightReader) -> None:
        self._resident.weights[matrix] = self._dense(matrix, reader)

    def _dense(self, matrix: Matrix, reader: WeightReader) -> Tensor:
        """What is quantized is expanded."""
        tensor = torch.empty(matrix.outputs, matrix.inputs, dtype=self._dtype, device=self._device.place)
        for segment in reader.segments(matrix):
            for first_row, rows in _float_rows(reader, segment):
                tensor.narrow(0, segment.first_output + first_row, len(rows)).copy_(as_tensor(rows).to(tensor.device))
        return tensor

    def load_adapter(self, slot: int, terms: Sequence[LowRank]) -> None:
        adapter = self._resident.adapters[slot] = {}
        for matrix, first_output, *factors, is_lookup in terms:
            down, up = (as_tensor(factor).to(self._device.place, self._dtype) for factor in factors)
            adapter.setdefault((matrix, is_lookup), []).append((first_output, down, up))

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        return max(math.prod(_block_shape(group)) for group in groups) * self._dtype.itemsize

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> None:
        width = self.cache_block_bytes(groups) // self._dtype.itemsize
        pool = torch.empty(blocks, width, dtype=self._dtype, device=self._device.place)
        for group in groups:
            shape = _block_shape(group)
            self._resident.caches.append((group.spec, pool[:, : math.prod(shape)].view(blocks, *shape).movedim(0, 2)))

    def state_bytes(self, spec: StateSpec) -> int:
        return 4 * sum(map(math.prod, _state_shapes(spec)))

    def allocate_states(self, spec: StateSpec, layers: int, slots: int) -> None:
        for _ in range(layers):
            parts = (torch.empty(slots, *shape, device=self._device.place) for shape in _state_shapes(spec))
            self._resident.states.append(LayerStates(spec, *parts))

    def record(
        self, function: Callable[[Ops[Tensor]], Tensor], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Tensor]:
        return EagerRecording(lambda rows: function(TorchOps(self._resident, rows, adapter_slots)))

    def take_seconds(self) -> dict[str, float]:
        return {}

    def tower_ops(self) -> TorchOps:
        return TorchOps(self._resident)

    def sample(self, logits: Tensor, draws: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        drawn = [sample_row(row, draw) for row, draw in zip(logits.cpu(), draws, strict=True)]
        token_ids = [0 if isinstance(each, SamplingFailure) else each[0] for each in drawn]
        self._device.upload(np.array(token_ids, np.int32), self._resident.drawn[first : first + len(draws)])
        return drawn
