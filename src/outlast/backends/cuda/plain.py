"""The kernels' twins: the plain PyTorch ops, and a plain way to use packed weights."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from outlast.backends.batch import Indices
from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels.experts import Stack
from outlast.backends.cuda.kernels.packing import TILE_OUTPUTS, Packed
from outlast.backends.cuda.kernels.plain_unpacking import floats_of
from outlast.backends.cuda.matrices import Part
from outlast.backends.protocol import Experts
from outlast.backends.torch.ops import LoadedModel, TorchOps
from outlast.backends.weights import Matrix

_MAX_DEQUANTIZED = 1 << 25  # weights at once. An embedding table can take gigabytes as floats


@dataclass
class GpuState:
    """The GPU, and what it holds beside the unquantized weights: quantized matrices and experts' address tables."""

    gpu: Gpu
    parts: Parts
    packed: dict[Matrix, list[Part]] = field(default_factory=dict)
    stacks: dict[Experts, list[list[Stack]]] = field(default_factory=dict)  # up, and down
    intercept: Callable[..., Any] | None = None  # during the self-check, it takes every call of a kernel

    def form_of(self, matrix: Matrix) -> Hashable:
        """A key that is equal for two matrices if the same compiled kernels serve both."""
        return matrix.outputs, matrix.inputs, bool(matrix.bias), *(part.form for part in self.packed.get(matrix, ()))


class PlainOps(TorchOps):
    def __init__(
        self, loaded: LoadedModel, on_gpu: GpuState, rows: int | None = None, adapter_slots: Indices | None = None
    ) -> None:
        super().__init__(loaded, rows, adapter_slots)
        self.rows, self._on_gpu, self._gpu, self._packed = rows, on_gpu, on_gpu.gpu, on_gpu.packed

    def _matmul(self, x: Tensor, weights: Matrix) -> Tensor:
        if weights not in self._packed:
            return super()._matmul(x, weights)
        out, bias = self._packed_matmul(x, weights), self._optional(weights.bias)
        return out if bias is None else out.add_(bias)

    def _packed_matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Dequantizes a slice of the outputs at a time."""
        out = x.new_empty(len(x), matrix.outputs)
        step = max(_MAX_DEQUANTIZED // (TILE_OUTPUTS * matrix.inputs), 1) * TILE_OUTPUTS
        for outputs, weights, order, input_scales in self._packed[matrix]:
            if not isinstance(weights, Packed):
                torch.mm(x, weights.to(x.dtype).T, out=out[:, outputs])
                continue
            inputs = x if order is None else x.index_select(1, order)
            inputs = inputs if input_scales is None else (inputs * input_scales).to(x.dtype)
            for first in range(0, weights.outputs, step):
                floats = self._dequantize(weights.narrow(first, min(step, weights.outputs - first)))
                torch.mm(inputs, floats.T, out=out[:, outputs][:, first : first + step])
        return out

    _fused_matmul = _packed_matmul

    def _rows_of(self, table: Matrix, ids: Tensor) -> Tensor:
        if table not in self._packed:
            return super()._rows_of(table, ids)
        [(_, weights, order, _)] = self._packed[table]
        assert isinstance(weights, Packed)
        rows = self._dequantize(weights, ids)
        return rows if order is None else torch.empty_like(rows).index_copy_(1, order.long(), rows)

    def _dequantize(self, weights: Packed, chosen: Tensor | None = None) -> Tensor:
        return floats_of(weights, chosen).to(self._loaded.dtype)
