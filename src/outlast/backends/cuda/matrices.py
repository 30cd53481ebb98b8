"""A matrix that is at least partly quantized, as it lies on the card."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outlast.backends.cuda.card import Card
from outlast.backends.cuda.kernels import quantized
from outlast.backends.cuda.kernels.quantized import Packed
from outlast.backends.torch.device import as_tensor
from outlast.backends.weights import Quantized, Segment, WeightReader

INT8 = Quantized(bits=8, group=64, permuted=False)  # for floats that are quantized as they load


class Part(NamedTuple):
    outputs: slice
    weights: Packed | Tensor
    order: Tensor | None = None  # of the inputs, where groups are scattered
    input_scales: Tensor | None = None

    @property
    def form(self) -> tuple[object, ...]:
        """Equal where one compiled kernel serves both."""
        constants = self.weights.constants if isinstance(self.weights, Packed) else None
        return self.outputs, constants, self.order is None, self.input_scales is None


def empty_packed(segment: Segment, device: torch.device) -> Packed:
    return Packed.empty(segment.matrix.outputs, segment.matrix.inputs, segment.quantized or INT8, device)


def load_packed(segment: Segment, reader: WeightReader, card: Card) -> tuple[Packed, Tensor | None, Tensor | None]:
    packed, order = empty_packed(segment, card.place), None
    if segment.quantized and segment.quantized.permuted:
        order = card.upload(reader.input_order(segment.matrix))
    for first_row, (values, zeros, scales) in _integers(segment, reader, card):
        packed.write(first_row, values if order is None else values.index_select(1, order), zeros, scales)
    return packed, order, card.upload(reader.input_scales(segment.matrix)) if segment.balanced else None


def _integers(segment: Segment, reader: WeightReader, card: Card) -> Iterator[tuple[int, list[Tensor]]]:
    if segment.quantized:
        for first_row, parts in reader.read_integers(segment.matrix):
            # Most formats store the transpose, which the card turns faster than the host.
            yield (
                first_row,
                [as_tensor(p.T).to(card.place).T if np.isfortran(p) else as_tensor(p).to(card.place) for p in parts],
            )
        return
    for first_row, stored in reader.read_stored(segment.matrix):
        rows, inputs = stored.shape
        floats = torch.nn.functional.pad(as_tensor(stored).to(card.place).float(), (0, -inputs % INT8.group))
        groups = floats.view(rows, -1, INT8.group)
        scales = groups.abs().amax(2) / 127
        values = (groups / scales[..., None]).nan_to_num(0).round().clamp(-127, 127) + 128
        yield first_row, [values.flatten(1)[:, :inputs].byte(), torch.full_like(scales, 128).byte(), scales]


def product(x: Tensor, parts: list[Part], card: Card) -> Tensor:
    out = x.new_empty(len(x), parts[-1].outputs.stop)
    for outputs, weights, order, input_scales in parts:
        if isinstance(weights, Packed):
            quantized.product(quantized.arrange(x, order, input_scales), weights, out[:, outputs], card.processors)
        else:
            torch.mm(x, weights.T, out=out[:, outputs])
    return out


def rows_of(parts: list[Part], ids: Tensor, dtype: torch.dtype) -> Tensor:
    """For an embedding, which is one tensor."""
    [(_, weights, order, _)] = parts
    assert isinstance(weights, Packed)
    rows = quantized.expand(weights, dtype, ids)
    return rows if order is None else torch.empty_like(rows).index_copy_(1, order.long(), rows)
