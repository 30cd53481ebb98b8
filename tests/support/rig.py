"""Runs single operations of any backend."""

import mmap

import numpy as np

from outlast.backends.cpu.backend import CpuBackend
from outlast.backends.cpu.ops import Rows
from outlast.backends.torch.backend import TorchBackend
from outlast.backends.weights import IntegerRows, Segment
from outlast.common.ipc.progress import ProgressPage


class Rig:
    """A backend with weights from a dict, on which single operations can be run."""

    def __init__(self, backend):
        self.backend = backend

    def hold(self, values, quantized=None, order=None):
        self._values, self._quantized, self._order = values, quantized, order

    def load(self, values, quantized=None, order=None):
        self.hold(values, quantized, order)
        self.backend.load_weights(list(values), self)

    def identity(self):
        return bytes(32)

    def segments(self, matrix):
        return [Segment(matrix, 0, self._quantized)]

    def stored_heads(self, matrix):
        return []

    def input_order(self, matrix):
        return self._order

    def read_integers(self, matrix):
        for start in range(0, matrix.outputs, 37):
            yield (
                start,
                IntegerRows(*(None if part is None else part[start : start + 37] for part in self._values[matrix])),
            )

    def read(self, weight):
        for start in range(0, len(self._values[weight]), 37):  # slices that cut through panels
            yield start, self._values[weight][start : start + 37].astype(np.float32)

    read_stored = read

    def array(self, values):
        values = np.array(values, np.float32)
        return Rows(values) if isinstance(self.backend, CpuBackend) else self.backend.encoder_ops().array(values)

    def run(self, function, *inputs, rows=None):
        arrays, rows = [self.array(values) for values in inputs], rows or len(inputs[0])
        recording = self.backend.record(lambda ops: function(ops, *arrays))
        recording.run(rows)
        return self.values(recording.output)

    def values(self, x):
        return np.asarray(x.buffer) if isinstance(x, Rows) else self.backend.encoder_ops().values(x)

    def sample(self, logits, rows):
        return list(self.backend.sample(self.array(logits), rows))


def new_progress():
    return ProgressPage(mmap.mmap(-1, 64))


def plain_rig():
    return Rig(TorchBackend(dtype="float32", threads=1, progress=new_progress()))
