"""Runs the forward pass: from a CUDA graph if the step is decode-only, and eagerly otherwise."""

import bisect
import functools
from collections.abc import Callable

from torch import Tensor

from outlast.backends.batch import Batch
from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels.pdl import uses_pdl
from outlast.backends.cuda.step import StepBuffers
from outlast.common.gpu_verdict import Part

_MAX_GRAPH_ROWS = 512


def graph_sizes(largest: int) -> list[int]:
    largest = min(largest, _MAX_GRAPH_ROWS)
    return [size for size in (1, 2, 4, 8, 16, 24, *range(32, largest, 16)) if size < largest] + [largest]


class GraphedRecording:
    """A forward pass. Until `warm_up` has run, every step is eager and has no padding."""

    output: Tensor

    def __init__(self, compute: Callable[[StepBuffers, int], Tensor], batch: Batch, gpu: Gpu) -> None:
        self._compute, self._batch, self._gpu, self._step = compute, batch, gpu, StepBuffers(batch, gpu)
        self._sizes: list[int] = []
        self.replays: dict[int, Callable[[], object]] = {}
        self.after_run: Callable[[int], None] = lambda rows: None

    def warm_up(self, parts: Parts, *, graphs: bool) -> None:
        """Runs every kind of step on padding, which compiles all kernels, and captures the graphs."""
        sizes = graph_sizes(min(len(self._batch.context_lengths), len(self._batch.token_ids)))
        pool = self._gpu.graph_pool()
        if len(self._batch.token_ids) > 1:
            self._step.upload_dummy_prefill()
            self._compute(self._step, 2)
        for size in reversed(sizes):  # smaller graphs reuse the memory of the largest
            self._step.upload(0, padding=size)
            hidden = self._compute(self._step, size)
            if size == sizes[-1]:
                self._decoded = hidden
            if graphs and self._step.allows_graphs:
                with parts.blaming(newest_mechanism()):  # a failed capture leaves PyTorch in no state to go on
                    self.replays[size] = self._gpu.capture(functools.partial(self._decode, size), pool)
        self._sizes = sizes if self._step.allows_graphs else []

    def _decode(self, size: int) -> None:
        self._decoded[:size] = self._compute(self._step, size)

    def run(self, rows: int) -> None:
        self.run_with(rows, self.replays)
        self.after_run(rows)

    def run_with(self, rows: int, replays: dict[int, Callable[[], object]]) -> None:
        batch, place = self._batch, bisect.bisect_left(self._sizes, rows)
        # Python code decides which rows take an image or a LoRA adapter, and a graph would skip that code.
        is_plain = not (batch.is_image[:rows].any() or batch.adapter_slots[:rows].any())
        if place == len(self._sizes) or batch.count_sequences(rows) < rows or not is_plain:
            self._step.upload(rows)
            self.output = self._compute(self._step, rows)
            return
        size = self._sizes[place]
        self._step.upload(rows, padding=size - rows)
        if replays:
            replays[size]()
        else:  # padded anyway, so that the bits match a graph's
            batch.is_image[rows:size] = batch.adapter_slots[rows:size] = 0
            self._decode(size)
        self.output = self._decoded[:rows]


def newest_mechanism() -> Part:
    """What to go without first if a graph fails. PDL's races show in a graph, where no host paces the kernels."""
    return "pdl" if uses_pdl() else "graphs"
