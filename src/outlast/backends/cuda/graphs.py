"""Runs the forward pass: from a CUDA graph if the step is small or decode-only, and eagerly otherwise."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outlast.backends.batch import Batch
from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels.pdl import uses_pdl
from outlast.backends.cuda.step import MAX_GRAPH_PREFILLS, StepBuffers
from outlast.common.gpu_verdict import Part

_MAX_DECODE_ROWS = 512


class Shape(NamedTuple):
    """What one graph serves. Shapes sort so that the first at or after a step's own is the one to use."""

    is_mixed: bool  # it may have prefills, or draft tokens
    rows: int


def graph_shapes(max_decodes: int, max_mixed_rows: int) -> list[Shape]:
    most = min(max_decodes, _MAX_DECODE_ROWS)
    decodes = [size for size in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if size < most] + [most]
    mixed = [size for size in (16, 32, 48, *range(64, max_mixed_rows + 1, 32)) if size <= max_mixed_rows]
    return [Shape(False, rows) for rows in decodes] + [Shape(True, rows) for rows in mixed]


class GraphedRecording:
    """A forward pass. Until `warm_up` has run, every step is eager and has no padding."""

    output: Tensor

    def __init__(self, compute: Callable[[StepBuffers, int], Tensor], batch: Batch, gpu: Gpu) -> None:
        self._compute, self._batch, self._gpu, self._step = compute, batch, gpu, StepBuffers(batch, gpu)
        self._shapes: list[Shape] = []
        self.replays: dict[Shape, Callable[[], object]] = {}
        self.after_run: Callable[[int], None] = lambda rows: None

    def warm_up(self, parts: Parts, *, graphs: bool) -> None:
        """Runs every kind of step on padding, which compiles all kernels, and captures the graphs."""
        most, pool = len(self._batch.token_ids), self._gpu.graph_pool()
        shapes = graph_shapes(min(len(self._batch.context_lengths), most), min(self._gpu.max_mixed_rows, most))
        largest_first = sorted(shapes, key=lambda shape: -shape.rows)  # smaller graphs reuse its memory
        for shape in largest_first:
            self._upload(0, shape)
            hidden = self._compute(self._step, shape.rows)
            if not self._step.allows_graphs:
                return
            if shape == largest_first[0]:
                self._padded_output = hidden
            if graphs:
                with parts.blaming(newest_mechanism()):  # a failed capture leaves PyTorch in no state to go on
                    self.replays[shape] = self._gpu.capture(functools.partial(self._run_padded, shape.rows), pool)
        self._shapes = shapes

    def run(self, rows: int) -> None:
        self.run_with(rows, self.replays)
        self.after_run(rows)

    def run_with(self, rows: int, replays: dict[Shape, Callable[[], object]]) -> None:
        if not (shape := self._shape_for(rows)):
            self._step.upload(rows)
            self.output = self._compute(self._step, rows)
            return
        self._upload(rows, shape)
        if replays:
            replays[shape]()
        else:  # padded anyway, so that the bits match a graph's
            self._batch.is_image[rows : shape.rows] = self._batch.adapter_slots[rows : shape.rows] = 0
            self._run_padded(shape.rows)
        self.output = self._padded_output[:rows]

    def _shape_for(self, rows: int) -> Shape | None:
        batch, count = self._batch, self._batch.count_sequences(rows)
        # Python code decides which rows take an image or a LoRA adapter, and a graph would skip that code.
        if batch.is_image[:rows].any() or batch.adapter_slots[:rows].any():
            return None
        if count < rows and (np.diff(batch.row_starts[: count + 1]) > 1).sum() > MAX_GRAPH_PREFILLS:
            return None
        later = self._shapes[bisect.bisect_left(self._shapes, Shape(count < rows, rows)) :]
        return later[0] if later and later[0].rows >= rows else None

    def _upload(self, rows: int, shape: Shape) -> None:
        if shape.is_mixed:
            self._step.upload_mixed(rows, shape.rows)
        else:
            self._step.upload(rows, padding=shape.rows - rows)

    def _run_padded(self, rows: int) -> None:
        self._padded_output[:rows] = self._compute(self._step, rows)


def newest_mechanism() -> Part:
    """What to go without first if a graph fails. PDL's races show in a graph, where no host paces the kernels."""
    return "pdl" if uses_pdl() else "graphs"
