"""Loads and multiplies matrices that are at least partly quantized on the GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels import quantized
from outlast.backends.cuda.kernels.packing import Packed, Terms
from outlast.backends.torch.device import as_tensor
from outlast.backends.weights import Quantized, Segment, WeightReader

INT8 = Quantized(bits=8, group=64, permuted=False)  # for floats that are quantized as they load


class Part(NamedTuple):
    outputs: slice
    weights: Packed | Tensor
    order: Tensor | None = None  # the inputs' permutation, if the groups are permuted
    input_scales: Tensor | None = None

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for two parts if one compiled kernel serves both."""
        layout = self.weights.layout if isinstance(self.weights, Packed) else None
        return self.outputs.start, self.outputs.stop, layout, self.order is None, self.input_scales is None


def _empty_packed(segment: Segment, device: torch.device) -> Packed:
    return Packed.empty(segment.matrix.outputs, segment.matrix.inputs, segment.quantized or INT8, device)


def packed_bytes(segment: Segment) -> int:
    """The size of what `load_packed` returns."""
    vectors = bool(segment.quantized and segment.quantized.permuted) + segment.has_input_scales
    return _empty_packed(segment, torch.device("meta")).nbytes + 4 * vectors * segment.matrix.inputs


def load_packed(segment: Segment, reader: WeightReader, gpu: Gpu) -> tuple[Packed, Tensor | None, Tensor | None]:
    packed, order = _empty_packed(segment, gpu.place), None
    if segment.quantized and segment.quantized.permuted:
        order = gpu.upload(reader.input_order(segment.matrix))
    for first_row, values, terms in _integers(segment, reader, gpu):
        packed.write(first_row, values if order is None else values.index_select(1, order), terms)
    return packed, order, gpu.upload(reader.input_scales(segment.matrix)) if segment.has_input_scales else None


def _upload(array: NDArray[Any], gpu: Gpu) -> Tensor:
    """Many formats store the transpose, and the GPU transposes faster than the host."""
    return as_tensor(array.T).to(gpu.place).T if np.isfortran(array) else as_tensor(array).to(gpu.place)


def _integers(segment: Segment, reader: WeightReader, gpu: Gpu) -> Iterator[tuple[int, Tensor, Terms]]:
    if segment.quantized:
        for first_row, integers in reader.read_integers(segment.matrix):
            terms = Terms._make(None if part is None else _upload(part, gpu) for part in integers[1:])
            yield first_row, _upload(integers.values, gpu), terms
        return
    for first_row, stored in reader.read_stored(segment.matrix):
        rows, inputs = stored.shape
        floats = torch.nn.functional.pad(as_tensor(stored).to(gpu.place).float(), (0, -inputs % INT8.group))
        groups = floats.view(rows, -1, INT8.group)
        scales = groups.abs().amax(2) / 127
        values = (groups / scales[..., None]).nan_to_num(0).round().clamp(-127, 127) + 128
        yield first_row, values.flatten(1)[:, :inputs].byte(), Terms(None, scales)


def matmul(x: Tensor, parts: list[Part], gpu: Gpu) -> Tensor:
    out = x.new_empty(len(x), parts[-1].outputs.stop)
    for outputs, weights, order, input_scales in parts:
        if isinstance(weights, Packed):
            quantized.matmul(quantized.arrange(x, order, input_scales), weights, out[:, outputs], gpu.sm_count)
        else:
            torch.mm(x, weights.T, out=out[:, outputs])
    return out


def rows_of(parts: list[Part], ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Looks up and dequantizes rows of an embedding table, which has a single part."""
    [(_, weights, order, _)] = parts
    assert isinstance(weights, Packed)
    rows = quantized.dequantize(weights, dtype, ids)
    return rows if order is None else torch.empty_like(rows).index_copy_(1, order.long(), rows)
