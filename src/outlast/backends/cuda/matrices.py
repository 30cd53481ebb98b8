"""Loads and multiplies matrices that are at least partly quantized on the GPU."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels import quantized
from outlast.backends.cuda.kernels.packing import TILE_OUTPUTS, Packed, Terms
from outlast.backends.torch.device import Allocate, allocator, as_tensor
from outlast.backends.weights import Matrix, Quantized, Segment, WeightReader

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


def place_packed(segment: Segment, zeros: Allocate) -> Part:
    matrix, first_output, form, has_input_scales = segment
    return Part(
        slice(first_output, first_output + matrix.outputs),
        Packed.empty(matrix.outputs, matrix.inputs, form or INT8, zeros),
        zeros([matrix.inputs], torch.int32) if form and form.permuted else None,
        zeros([matrix.inputs], torch.float32) if has_input_scales else None,
    )


def may_share_order(segments: list[Segment]) -> bool:
    """Whether the segments differ only in their permutations. In GPTQ, modules with the same input get the same one."""
    form = segments[0].quantized
    is_alike = (each.quantized == form and each.matrix.outputs % TILE_OUTPUTS == 0 for each in segments)
    return bool(segments[1:] and form and form.permuted and all(is_alike)) and not any(
        each.has_input_scales for each in segments
    )


def place_side_by_side(matrix: Matrix, segments: list[Segment], zeros: Allocate) -> tuple[Part, list[Part]]:
    """Returns the whole matrix with its first segment's order, and the segments, which are views of it."""
    whole, parts = place_packed(Segment(matrix, 0, segments[0].quantized), zeros), list[Part]()
    assert isinstance(whole.weights, Packed)
    for own, first, _, _ in segments:
        order = zeros([matrix.inputs], torch.int32) if parts else whole.order
        parts.append(Part(slice(first, first + own.outputs), whole.weights.narrow(first, own.outputs), order))
    return whole, parts


def have_one_order(parts: list[Part]) -> bool:
    orders = [part.order for part in parts if part.order is not None]
    return all(torch.equal(orders[0], each) for each in orders[1:])


def packed_bytes(segment: Segment) -> int:
    vectors = bool(segment.quantized and segment.quantized.permuted) + segment.has_input_scales
    matrix = segment.matrix
    return _packed_bytes(matrix.outputs, matrix.inputs, segment.quantized or INT8) + 4 * vectors * matrix.inputs


@functools.cache
def _packed_bytes(outputs: int, inputs: int, form: Quantized) -> int:
    return Packed.empty(outputs, inputs, form, allocator(torch.device("meta"))).nbytes


def fill_packed(part: Part, segment: Segment, reader: WeightReader, gpu: Gpu) -> None:
    _, packed, order, input_scales = part
    assert isinstance(packed, Packed)
    if order is not None:
        gpu.upload(reader.input_order(segment.matrix), order)
    for first_row, values, terms in _integers(segment, reader, gpu):
        packed.write(first_row, values if order is None else values.index_select(1, order), terms)
    if input_scales is not None:
        gpu.upload(reader.input_scales(segment.matrix), input_scales)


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
