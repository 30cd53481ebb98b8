"""The pass over the layers: a CUDA graph where every sequence decodes, and launched from Python otherwise."""

import bisect
import functools
from collections.abc import Callable

from torch import Tensor

from outlast.backends.batch import Batch
from outlast.backends.cuda.card import Card
from outlast.backends.cuda.step import StepBuffers

_MOST_GRAPH_ROWS = 512


def graph_sizes(most: int) -> list[int]:
    most = min(most, _MOST_GRAPH_ROWS)
    return [size for size in (1, 2, 4, 8, 16, 24, *range(32, most, 16)) if size < most] + [most]


class GraphedRecording:
    """Building one runs every kind of step on padding, which compiles all of its kernels."""

    output: Tensor

    def __init__(
        self, compute: Callable[[StepBuffers, int], Tensor], batch: Batch, card: Card, *, graphs: bool
    ) -> None:
        self._compute, self._batch, self._step = compute, batch, StepBuffers(batch, card)
        self._sizes = graph_sizes(min(len(batch.context_lengths), len(batch.token_ids)))
        self._replays: dict[int, Callable[[], object]] = {}
        if len(batch.token_ids) > 1:
            self._step.upload_blank_prompt()
            compute(self._step, 2)
        for size in reversed(self._sizes):  # the smaller ones fit into the memory of the largest
            self._step.upload(0, padding=size)
            hidden = compute(self._step, size)
            if size == self._sizes[-1]:
                self._decoded = hidden
            if graphs:
                self._replays[size] = card.capture(functools.partial(self._decode, size))

    def _decode(self, size: int) -> None:
        self._decoded[:size] = self._compute(self._step, size)

    def run(self, rows: int) -> None:
        batch, place = self._batch, bisect.bisect_left(self._sizes, rows)
        # The host decides which rows take an image or an adapter, and a graph would not ask it.
        is_plain = not (batch.is_image[:rows].any() or batch.adapter_slots[:rows].any())
        if place == len(self._sizes) or self._step.count_sequences(rows) < rows or not is_plain:
            self._step.upload(rows)
            self.output = self._compute(self._step, rows)
            return
        size = self._sizes[place]
        self._step.upload(rows, padding=size - rows)
        if self._replays:
            self._replays[size]()
        else:  # padded all the same, so that the bits are those of a graph
            batch.is_image[rows:size] = batch.adapter_slots[rows:size] = 0
            self._decode(size)
        self.output = self._decoded[:rows]
