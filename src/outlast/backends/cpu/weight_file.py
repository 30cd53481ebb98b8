"""Packed weights, in a memory file that outlives the worker.

The layout follows from the model's list of weights. A fingerprint of it is written last, so a file without
one is packed again. A finished file is sealed and mapped read-only: no stray write can damage it.
"""

import fcntl
import hashlib
import os
import sys
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.backends.cpu.memory import round_up
from outlast.backends.weights import Matrix, Vector, Weight, WeightReader

_ALIGNMENT = 64  # also the room for the fingerprint


class PackedWeights:
    def __init__(self, memory: NDArray[np.uint8], places: dict[Weight, slice], bits: int) -> None:
        self._memory, self._places, self._bits = memory, places, bits

    def matrix(self, weight: Matrix) -> _native.PackedMatrix:
        memory = self._memory[self._places[weight]]
        return _native.PackedMatrix(memory, weight.outputs, weight.inputs, self._bits)

    def vector(self, weight: Vector) -> NDArray[np.float32]:
        return self._memory[self._places[weight]].view(np.float32)


class WeightLayout:
    def __init__(self, device: _native.Device, weights: Sequence[Weight], bits: int) -> None:
        self._device, self._bits = device, bits
        self._places: dict[Weight, slice] = {}
        self.size = _ALIGNMENT
        for weight in weights:
            if isinstance(weight, Matrix):
                size = device.matrix_bytes(weight.outputs, weight.inputs, bits)
            else:
                size = 4 * weight.size
            self._places[weight] = slice(self.size, self.size + size)
            self.size += round_up(size, _ALIGNMENT)
        self.size = round_up(self.size, _native.HUGE_PAGE_BYTES)

    def open(self, fd: int, open_reader: Callable[[], WeightReader]) -> PackedWeights:
        fingerprint = hashlib.sha256(repr(self._places).encode()).digest()
        if os.pread(fd, len(fingerprint), 0) != fingerprint:
            self._pack(fd, open_reader())
            os.pwrite(fd, fingerprint, 0)
        if sys.platform == "linux":
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return PackedWeights(_native.map_file(fd, self.size, writable=False), self._places, self._bits)

    def _pack(self, fd: int, reader: WeightReader) -> None:
        os.ftruncate(fd, 0)
        os.ftruncate(fd, self.size)
        memory = _native.map_file(fd, self.size, writable=True)
        for start in range(0, self.size, _native.HUGE_PAGE_BYTES):
            _native.request_huge_page(memory[start:])
        packed = PackedWeights(memory, self._places, self._bits)
        for weight in self._places:
            for first_row, rows in reader.read(weight):
                if isinstance(weight, Matrix):
                    self._device.pack(packed.matrix(weight), first_row, rows)
                else:
                    packed.vector(weight)[first_row : first_row + len(rows)] = rows
