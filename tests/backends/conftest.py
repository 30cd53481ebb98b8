import mmap
import os

import numpy as np
import pytest
import torch

from outlast import _native
from outlast.backends.cpu.backend import CpuBackend
from outlast.backends.cpu.ops import Rows
from outlast.backends.torch.backend import TorchBackend
from outlast.backends.weights import IntegerRows, Segment
from outlast.common.progress import ProgressPage


class Rig:
    """A backend with weights from a dict, on which single operations can be run."""

    def __init__(self, backend):
        self.backend = backend

    def load(self, values, quantized=None, order=None):
        self._values, self._quantized, self._order = values, quantized, order
        self.backend.load_weights(list(values), self)

    def segments(self, matrix):
        return [Segment(matrix, 0, self._quantized)]

    def input_order(self, matrix):
        return self._order

    def read_integers(self, matrix):
        for start in range(0, matrix.outputs, 37):
            yield start, IntegerRows(*(part[start : start + 37] for part in self._values[matrix]))

    def read(self, weight):
        for start in range(0, len(self._values[weight]), 37):  # slices that cut through panels
            yield start, self._values[weight][start : start + 37].astype(np.float32)

    def array(self, values):
        values = np.array(values, np.float32)
        return Rows(values) if isinstance(self.backend, CpuBackend) else torch.from_numpy(values)

    def run(self, function, *inputs, rows=None):
        arrays, rows = [self.array(values) for values in inputs], rows or len(inputs[0])
        recording = self.backend.record(lambda ops: function(ops, *arrays))
        recording.run(rows)
        return np.asarray(getattr(recording.output, "buffer", recording.output))


@pytest.fixture(params=_native.instruction_sets())
def native(request):
    if not _native.instruction_sets()[request.param]:
        pytest.skip(f"this processor cannot run {request.param}")
    descriptors = []

    def make(quantization=None, threads=2):
        descriptors.extend(os.memfd_create("test", os.MFD_ALLOW_SEALING) for _ in range(2))
        backend = CpuBackend(
            instruction_set=request.param,
            threads=threads,
            quantization=quantization,
            progress=ProgressPage(mmap.mmap(-1, 64)),
            weights_fd=descriptors[-2],
            cache_fd=descriptors[-1],
        )
        return Rig(backend)

    yield make
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.fixture
def plain():
    return Rig(TorchBackend(dtype="float32", threads=1, progress=ProgressPage(mmap.mmap(-1, 64))))
