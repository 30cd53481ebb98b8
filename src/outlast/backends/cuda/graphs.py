"""Runs the forward pass: from a CUDA graph if the step is decode-only, and eagerly otherwise."""

import bisect
import functools
from collections.abc import Callable

from torch import Tensor

from outlast.backends.batch import Batch
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.step import StepBuffers

_MAX_GRAPH_ROWS = 512


def graph_sizes(largest: int) -> list[int]:
    largest = min(largest, _MAX_GRAPH_ROWS)
    return [size for size in (1, 2, 4, 8, 16, 24, *range(32, largest, 16)) if size < largest] + [largest]


class GraphedRecording:
    """The constructor warms up on padding with every kind of step, which compiles all kernels, and captures graphs."""

    output: Tensor

    def __init__(self, compute: Callable[[StepBuffers, int], Tensor], batch: Batch, gpu: Gpu, *, graphs: bool) -> None:
        self._compute, self._batch, self._step = compute, batch, StepBuffers(batch, gpu)
        self._sizes = graph_sizes(min(len(batch.context_lengths), len(batch.token_ids)))
        self._replays: dict[int, Callable[[], object]] = {}
        if len(batch.token_ids) > 1:
            self._step.upload_dummy_prefill()
            compute(self._step, 2)
        for size in reversed(self._sizes):  # smaller graphs reuse the memory of the largest
            self._step.upload(0, padding=size)
            hidden = compute(self._step, size)
            if size == self._sizes[-1]:
                self._decoded = hidden
            if graphs and self.allows_graphs:
                self._replays[size] = gpu.capture(functools.partial(self._decode, size))
        if not self.allows_graphs:
            self._sizes = []  # so no step is padded either

    @property
    def allows_graphs(self) -> bool:
        return self._step.allows_graphs

    def _decode(self, size: int) -> None:
        self._decoded[:size] = self._compute(self._step, size)

    def run(self, rows: int) -> None:
        batch, place = self._batch, bisect.bisect_left(self._sizes, rows)
        # Python code decides which rows take an image or a LoRA adapter, and a graph would skip that code.
        is_plain = not (batch.is_image[:rows].any() or batch.adapter_slots[:rows].any())
        if place == len(self._sizes) or batch.count_sequences(rows) < rows or not is_plain:
            self._step.upload(rows)
            self.output = self._compute(self._step, rows)
            return
        size = self._sizes[place]
        self._step.upload(rows, padding=size - rows)
        if self._replays:
            self._replays[size]()
        else:  # padded anyway, so that the bits match a graph's
            batch.is_image[rows:size] = batch.adapter_slots[rows:size] = 0
            self._decode(size)
        self.output = self._decoded[:rows]
