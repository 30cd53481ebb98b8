"""Packed weights, in a memory file that outlives the worker.

The layout follows from the model's list of weights. The header holds the model's identity, and a hash of the identity
and the layout. The header is written last, so an unfinished file is packed again.
A finished file is sealed and mapped read-only: no stray write can damage it.
"""

import functools
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.backends.batch import Floats
from outlast.backends.cpu.pages import place_pages
from outlast.backends.weights import Matrix, Quantized, Segment, Vector, Weight, WeightReader
from outlast.common import machine
from outlast.common.sizes import round_up

FULL_BITS = 12  # per weight when `quantization` is off, plus one scale per 64 weights
_IDENTITY_BYTES = 32
HEADER_BYTES = _ALIGNMENT = 64


def packed_identity(fd: int) -> bytes:
    """Returns the identity of the model in a finished weight file, or b"" if the backend keeps no such file."""
    return os.pread(fd, _IDENTITY_BYTES, 0)


@functools.cache
def _native_format(form: Quantized) -> _native.WeightFormat:
    """`with_layout` in csrc/kernels/weight_layout.h maps the result to a kernel."""
    scale = _native.ScaleKind[form.scale.upper()]
    return _native.WeightFormat(form.bits, form.group, scale, form.table, form.has_minimums)


class _Placement(NamedTuple):
    segment: Segment
    format: Quantized  # with a group of 0 for floats
    data: slice
    order: slice | None
    input_scales: slice | None

    def within(self, memory: NDArray[np.uint8]) -> _native.PackedMatrix:
        shape = self.segment.matrix.outputs, self.segment.matrix.inputs
        order = memory[self.order].view(np.int32) if self.order else None
        scales = memory[self.input_scales].view(np.float32) if self.input_scales else None
        return _native.PackedMatrix(memory[self.data], *shape, _native_format(self.format), order, scales)


class WeightLayout:
    def __init__(self, device: _native.Device, weights: Sequence[Weight], reader: WeightReader, bits: int) -> None:
        """Float weights are packed to `bits`. Quantized checkpoints keep their own bit width."""
        self._device, self._reader, self._bits = device, reader, bits
        self.size = HEADER_BYTES
        self.vectors = {weight: self._reserve(4 * weight.size) for weight in weights if isinstance(weight, Vector)}
        self.matrices = {
            weight: list(map(self._place, reader.segments(weight))) for weight in weights if isinstance(weight, Matrix)
        }
        self.size = round_up(self.size, _native.HUGE_PAGE_BYTES)

    def open(self, fd: int) -> "PackedWeights":
        if os.pread(fd, HEADER_BYTES, 0) != self._header(packed_identity(fd)):
            self._pack(fd)
            os.pwrite(fd, self._header(self._reader.identity()), 0)
        machine.seal(fd)
        return PackedWeights(_native.map_file(fd, self.size, writable=False), self)

    def _header(self, identity: bytes) -> bytes:
        return identity + hashlib.sha256(identity + repr((self.vectors, self.matrices)).encode()).digest()

    def _reserve(self, size: int) -> slice:
        start, self.size = self.size, self.size + round_up(size, _ALIGNMENT)
        return slice(start, start + size)

    def _place(self, segment: Segment) -> _Placement:
        matrix, _, quantized, has_input_scales = segment
        form = quantized or Quantized(FULL_BITS if matrix.is_delicate else self._bits, 0)
        if form.scale == "float" and form.group >= matrix.inputs:
            form = form._replace(group=round_up(matrix.inputs, 64))
        order = self._reserve(4 * matrix.inputs) if form.permuted else None
        input_scales = self._reserve(4 * matrix.inputs) if has_input_scales else None
        data = self._reserve(self._device.matrix_bytes(matrix.outputs, matrix.inputs, _native_format(form)))
        return _Placement(segment, form, data, order, input_scales)

    def _pack(self, fd: int) -> None:
        os.ftruncate(fd, 0)
        machine.resize_for_weights(fd, self.size)
        memory = _native.map_file(fd, self.size, writable=True)
        place_pages(memory, range(self.size // _native.HUGE_PAGE_BYTES))
        for vector, data in self.vectors.items():
            for first, values in self._reader.read(vector):
                memory[data].view(np.float32)[first : first + len(values)] = values
        for places in self.matrices.values():
            for place in places:
                self._pack_segment(place, memory)

    def _pack_segment(self, place: _Placement, memory: NDArray[np.uint8]) -> None:
        matrix, packed = place.segment.matrix, place.within(memory)
        if place.order:
            memory[place.order].view(np.int32)[:] = self._reader.input_order(matrix)
        if place.input_scales:
            memory[place.input_scales].view(np.float32)[:] = self._reader.input_scales(matrix)
        if place.segment.quantized:
            for first_row, integers in self._reader.read_integers(matrix):
                self._device.pack_integers(packed, first_row, *integers)
        else:
            for first_row, rows in self._reader.read(matrix):
                self._device.pack(packed, first_row, rows)


class PackedWeights:
    def __init__(self, memory: NDArray[np.uint8], layout: WeightLayout) -> None:
        self._memory, self._layout = memory, layout

    def segments(self, weight: Matrix) -> list[tuple[_native.PackedMatrix, int]]:
        """Returns each packed segment of the matrix, with the index of its first output."""
        return [(place.within(self._memory), place.segment.first_output) for place in self._layout.matrices[weight]]

    def vector(self, weight: Vector) -> Floats:
        return self._memory[self._layout.vectors[weight]].view(np.float32)
