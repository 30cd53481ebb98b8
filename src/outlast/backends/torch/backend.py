"""The PyTorch `Backend`. Its weights and KV cache do not outlive the worker."""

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
from outlast.backends.torch.ops import MAX_SAMPLED_ROWS, LayerStates, LoadedModel, TorchOps
from outlast.backends.torch.sampling import sample_row
from outlast.backends.weights import LoraWeights, Matrix, Segment, Weight, WeightReader
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import ProgressPage


def _block_shape(group: CacheGroup) -> tuple[int, ...]:
    return group.layers, 1 if group.spec.rotated_dim else 2, BLOCK_TOKENS, group.spec.kv_heads, group.spec.key_dim


def _index_shape(group: CacheGroup) -> tuple[int, ...]:
    index = group.spec.index
    return (group.layers, BLOCK_TOKENS // index.group_tokens, index.dim) if index else (group.layers, 0, 0)


def _state_shapes(spec: StateSpec) -> tuple[tuple[int, ...], ...]:
    return (spec.taps - 1, spec.channels), (spec.value_heads, spec.key_dim, spec.value_dim)


def _float_rows(reader: WeightReader, segment: Segment) -> Iterator[tuple[int, NDArray[Any]]]:
    matrix, _, quantized, has_input_scales = segment
    if not quantized:
        yield from reader.read_stored(matrix)
        return
    order = reader.input_order(matrix) if quantized.permuted else None
    for first_row, integers in reader.read_integers(matrix):
        weights = integers.floats(quantized, order)
        yield first_row, weights * reader.input_scales(matrix) if has_input_scales else weights


class EagerRecording:
    """A `Recording` that runs the model's Python code on every call."""

    output: Tensor

    def __init__(self, compute: Callable[[int], Tensor]) -> None:
        self._compute = compute

    def run(self, rows: int) -> None:
        self.output = self._compute(rows)


class TorchBackend:
    """Overlaps steps even on a CPU, where that gains nothing, so that the logic is tested without a GPU."""

    traits = Traits(overlaps=True)

    def __init__(self, *, dtype: str, threads: int, progress: ProgressPage, device: Device | None = None) -> None:
        torch.set_num_threads(threads)
        self._device = device or Device("cpu")
        self._dtype: torch.dtype = getattr(torch, dtype)
        sampled_ids = torch.zeros(MAX_SAMPLED_ROWS, dtype=torch.int32, device=self._device.place)
        self._loaded = LoadedModel(self._device, self._dtype, progress, sampled_ids)
        self.description = f"PyTorch in {dtype}, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int:
        return sum(weight.size * (self._dtype.itemsize if isinstance(weight, Matrix) else 4) for weight in weights)

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        """Keeps norm weights in float32, since 16 bits would round away most of 1 + weight."""
        biases = {weight.bias for weight in weights if isinstance(weight, Matrix)}
        for weight in weights:
            if isinstance(weight, Matrix):
                self._load_matrix(weight, reader)
            else:
                values = as_tensor(np.concatenate([part for _, part in reader.read(weight)]))
                dtype = self._dtype if weight in biases else torch.float32
                self._loaded.weights[weight] = values.to(self._device.place, dtype)

    def _load_matrix(self, matrix: Matrix, reader: WeightReader) -> None:
        self._loaded.weights[matrix] = self._dense(matrix, reader)

    def _dense(self, matrix: Matrix, reader: WeightReader) -> Tensor:
        """Loads the matrix as one float tensor, dequantizing it if needed."""
        tensor = torch.empty(matrix.outputs, matrix.inputs, dtype=self._dtype, device=self._device.place)
        for segment in reader.segments(matrix):
            for first_row, rows in _float_rows(reader, segment):
                tensor.narrow(0, segment.first_output + first_row, len(rows)).copy_(as_tensor(rows).to(tensor.device))
        return tensor

    def load_adapter(self, slot: int, terms: Sequence[LoraWeights]) -> None:
        adapter = self._loaded.adapters[slot] = {}
        for matrix, first_output, *factors, is_lookup in terms:
            down, up = (as_tensor(factor).to(self._device.place, self._dtype) for factor in factors)
            adapter.setdefault((matrix, is_lookup), []).append((first_output, down, up))

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        values = max(math.prod(_block_shape(group)) + math.prod(_index_shape(group)) for group in groups)
        return values * self._dtype.itemsize

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> None:
        width = self.cache_block_bytes(groups) // self._dtype.itemsize
        pool = torch.empty(blocks, width, dtype=self._dtype, device=self._device.place)
        for group in groups:
            shape = _block_shape(group)
            self._loaded.caches.append((group.spec, pool[:, : math.prod(shape)].view(blocks, *shape).movedim(0, 2)))
            pooled = pool.narrow(1, math.prod(shape), math.prod(_index_shape(group)))
            self._loaded.pooled_keys.append(pooled.view(blocks, *_index_shape(group)).movedim(0, 1))

    def state_bytes(self, spec: StateSpec) -> int:
        return 4 * sum(map(math.prod, _state_shapes(spec)))

    def allocate_states(self, specs: Sequence[StateSpec], counts: Sequence[int], slots: int) -> None:
        for spec in (spec for spec, count in zip(specs, counts, strict=True) for _ in range(count)):
            parts = (torch.empty(slots, *shape, device=self._device.place) for shape in _state_shapes(spec))
            self._loaded.states.append(LayerStates(spec, *parts))

    def record(
        self, function: Callable[[Ops[Tensor]], Tensor], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Tensor]:
        return EagerRecording(lambda rows: function(TorchOps(self._loaded, rows, adapter_slots)))

    def take_kernel_seconds(self) -> dict[str, float]:
        return {}

    def encoder_ops(self) -> TorchOps:
        return TorchOps(self._loaded)

    def sample(self, logits: Tensor, rows: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        sampled = [sample_row(values, row) for values, row in zip(logits.cpu(), rows, strict=True)]
        token_ids = [0 if isinstance(each, SamplingFailure) else each[0] for each in sampled]
        self._device.upload(np.array(token_ids, np.int32), self._loaded.sampled_ids[first : first + len(rows)])
        return sampled
