"""The PyTorch `Backend`. On a CPU, its weights and KV cache do not outlive the worker."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.backends.batch import Batch, CacheGroup, Indices, StateSpec
from outlast.backends.protocol import CacheMemory, Ops, Recording, Sampled, SamplingFailure, SamplingRow, Traits
from outlast.backends.torch.device import Allocate, Device, allocator, as_tensor
from outlast.backends.torch.int8_cache import Int8Cache
from outlast.backends.torch.ops import MAX_SAMPLED_ROWS, LayerStates, LoadedModel, TorchOps
from outlast.backends.torch.sampling import sample_row
from outlast.backends.weights import LoraWeights, Matrix, Segment, Weight, WeightReader
from outlast.common import checks
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import ProgressPage
from outlast.common.sizes import round_up

_Field: TypeAlias = tuple[tuple[int, ...], torch.dtype]  # of a KV block, or of a slot of recurrent states
_ALIGNMENT = 16


def _block_shape(group: CacheGroup) -> tuple[int, ...]:
    return group.layers, 1 if group.spec.rotated_dim else 2, BLOCK_TOKENS, group.spec.kv_heads, group.spec.key_dim


def _index_shape(group: CacheGroup) -> tuple[int, ...]:
    index = group.spec.index
    return (group.layers, BLOCK_TOKENS // index.group_tokens, index.dim) if index else (group.layers, 0, 0)


def _state_fields(spec: StateSpec) -> list[_Field]:
    shapes = (spec.taps - 1, spec.channels), (spec.value_heads, spec.key_dim, spec.value_dim)
    return [(shape, torch.float32) for shape in shapes]


def _row_bytes(fields: Sequence[_Field]) -> int:
    return sum(round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT) for shape, dtype in fields)


def _views(pool: Tensor, fields: Sequence[_Field]) -> list[Tensor]:
    """Cuts each row of bytes into the fields, and returns each field as [rows, *shape]."""
    views, start = [], 0
    for shape, dtype in fields:
        views.append(pool.view(dtype).narrow(1, start // dtype.itemsize, math.prod(shape)).view(len(pool), *shape))
        start += _row_bytes([(shape, dtype)])
    return views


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

    def __init__(
        self, *, dtype: str, threads: int, progress: ProgressPage, device: Device | None = None, cache_bits: int = 16
    ) -> None:
        torch.set_num_threads(threads)
        self._device = device or Device("cpu")
        self._dtype: torch.dtype = getattr(torch, dtype)
        sampled_ids = torch.zeros(MAX_SAMPLED_ROWS, dtype=torch.int32, device=self._device.place)
        self._loaded = LoadedModel(self._device, self._dtype, progress, sampled_ids)
        self._has_int8_cache, self._precision = cache_bits == 8, dtype + ", KV cache in int8" * (cache_bits == 8)
        self._extension: Callable[[TorchOps], Any] | None = None
        self.description = f"PyTorch in {self._precision}, threads: {threads}"

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int:
        return sum(weight.size * (self._dtype.itemsize if isinstance(weight, Matrix) else 4) for weight in weights)

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        self._place(weights, reader, allocator(self._device.place))
        self._fill(weights, reader)

    def _place(self, weights: Sequence[Weight], reader: WeightReader, allocate: Allocate) -> None:
        """Keeps norm weights in float32, since 16 bits would round away most of 1 + weight."""
        biases = {weight.bias for weight in weights if isinstance(weight, Matrix)}
        for weight in weights:
            if isinstance(weight, Matrix):
                self._place_matrix(weight, reader, allocate)
            else:
                self._loaded.weights[weight] = allocate(
                    [weight.size], self._dtype if weight in biases else torch.float32
                )

    def _fill(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        for weight in weights:
            if isinstance(weight, Matrix):
                self._fill_matrix(weight, reader)
            else:
                self._loaded.weights[weight].copy_(as_tensor(np.concatenate([part for _, part in reader.read(weight)])))

    def _place_matrix(self, matrix: Matrix, reader: WeightReader, allocate: Allocate) -> None:
        self._loaded.weights[matrix] = allocate([matrix.outputs, matrix.inputs], self._dtype)

    def _fill_matrix(self, matrix: Matrix, reader: WeightReader) -> None:
        for segment in reader.segments(matrix):
            self._fill_floats(self._loaded.weights[matrix][segment.first_output :], segment, reader)

    def _fill_floats(self, tensor: Tensor, segment: Segment, reader: WeightReader) -> None:
        """Dequantizes the segment if needed."""
        for first_row, rows in _float_rows(reader, segment):
            tensor.narrow(0, first_row, len(rows)).copy_(as_tensor(rows).to(tensor.device))

    def load_adapter(self, slot: int, terms: Sequence[LoraWeights]) -> None:
        adapter = self._loaded.adapters[slot] = {}
        for matrix, first_output, *factors, is_lookup in terms:
            down, up = (as_tensor(factor).to(self._device.place, self._dtype) for factor in factors)
            adapter.setdefault((matrix, is_lookup), []).append((first_output, down, up))

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        return max(_row_bytes(self._block_fields(group)) for group in groups)

    def _block_fields(self, group: CacheGroup) -> list[_Field]:
        shape, pooled = _block_shape(group), (_index_shape(group), self._dtype)
        if not self._has_int8_cache:
            return [pooled, (shape, self._dtype)]
        if group.spec.rotated_dim:
            checks.unsupported("kv_cache_dtype", "8-bit cache for latent attention outside its native backend")
        return [pooled, (shape, torch.int8), ((*shape[:-1], 1), torch.float32)]

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> CacheMemory | None:
        pool, memory = self._pool("blocks", blocks, self.cache_block_bytes(groups))
        for group in groups:
            pooled, *parts = _views(pool, self._block_fields(group))
            numbers, *scales = (each.movedim(0, 2) for each in parts)
            self._loaded.caches.append((group.spec, Int8Cache(numbers, scales[0], self._dtype) if scales else numbers))
            self._loaded.pooled_keys.append(pooled.movedim(0, 1))
        return memory

    def state_bytes(self, spec: StateSpec) -> int:
        return _row_bytes(_state_fields(spec))

    def allocate_states(self, specs: Sequence[StateSpec], counts: Sequence[int], slots: int) -> CacheMemory | None:
        each = [spec for spec, count in zip(specs, counts, strict=True) for _ in range(count)]
        fields = [field for spec in each for field in _state_fields(spec)]
        pool, memory = self._pool("states", slots, _row_bytes(fields))
        views = _views(pool, fields)
        self._loaded.states += map(LayerStates, each, views[::2], views[1::2])
        return memory

    def _pool(self, use: Literal["blocks", "states"], count: int, each_bytes: int) -> tuple[Tensor, CacheMemory | None]:
        """Allocates a row of bytes for each block or slot."""
        return torch.empty(count, each_bytes, dtype=torch.uint8, device=self._device.place), None

    def extend_ops(self, extension: Callable[[TorchOps], Any]) -> None:
        """Has recordings run on `extension(ops)`, which leaves part of the work to other ranks or to the host."""
        self._extension = extension

    def _extended(self, ops: TorchOps) -> Ops[Tensor]:
        return self._extension(ops) if self._extension else ops

    def record(
        self, function: Callable[[Ops[Tensor]], Tensor], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Tensor]:
        return EagerRecording(lambda rows: function(self._extended(TorchOps(self._loaded, rows, adapter_slots))))

    def take_kernel_seconds(self) -> dict[str, float]:
        return {}

    def encoder_ops(self) -> TorchOps:
        return TorchOps(self._loaded)

    def sample(self, logits: Tensor, rows: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        sampled = [sample_row(values, row) for values, row in zip(logits.cpu(), rows, strict=True)]
        token_ids = [0 if isinstance(each, SamplingFailure) else each[0] for each in sampled]
        self._device.upload(np.array(token_ids, np.int32), self._loaded.sampled_ids[first : first + len(rows)])
        return sampled
