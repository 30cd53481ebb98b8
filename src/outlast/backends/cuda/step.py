"""A step's input buffers on the device. CUDA graphs hold their addresses, so every step reuses the same memory."""

import numpy as np
import torch
from torch import Tensor

from outlast.backends.batch import Batch, Indices
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels.attention import Sequences, count_splits
from outlast.common.cache_geometry import blocks_for
from outlast.common.sizes import round_up

MAX_GRAPH_PREFILLS = 8
_ALIGNMENT = 4  # in int32s: Triton specializes on 16-byte alignment


class StepBuffers:
    """All buffers but the block tables share one allocation, and are uploaded in one copy.

    Rows of padding belong to sequences without a context, and write nothing to the cache.
    """

    sequences: Sequences

    def __init__(self, batch: Batch, gpu: Gpu) -> None:
        self._batch, self._gpu = batch, gpu
        self.allows_graphs = True  # until an op finds otherwise, during warm-up
        most = len(batch.context_lengths) + MAX_GRAPH_PREFILLS + 3
        own = [np.zeros(size, np.int32) for size in (most, most, most, most, most + gpu.sm_count)]
        self._starts, self._lengths, self._order, self._split_starts, self._split_owners = own
        self._slot_buffers = [*batch.slots, batch.state_sources, batch.state_saves]  # padded with -1, which is no slot
        self._by_row = [batch.token_ids, batch.positions, batch.rotary_positions, batch.is_long, batch.visible_ends]
        buffers = [*self._slot_buffers, *self._by_row, *own]
        self._staged = np.zeros(sum(round_up(buffer.size, _ALIGNMENT) for buffer in buffers), np.int32)
        self._whole = torch.zeros(len(self._staged), dtype=torch.int32, device=gpu.place)
        self._copies: dict[int, tuple[Indices, Tensor]] = {}  # by the address of the batch's buffer
        start = 0
        for buffer in buffers:
            part = slice(start, start + buffer.size)
            self._copies[buffer.ctypes.data] = (
                self._staged[part].reshape(buffer.shape),
                self._whole[part].view(buffer.shape),
            )
            start += round_up(buffer.size, _ALIGNMENT)
        groups, sequences, blocks = batch.block_tables.shape
        self.tables = self._whole.new_zeros(groups, sequences, round_up(blocks, _ALIGNMENT))

    def on_device(self, buffer: Indices) -> Tensor:
        return self._copies[buffer.ctypes.data][1]

    def upload(self, rows: int, padding: int = 0) -> None:
        """Uploads the batch, and a decode for each row of padding."""
        chunks = self._stage(rows, np.ones(padding, np.int32))
        decodes, prefills = np.flatnonzero(chunks == 1), np.flatnonzero(chunks > 1)
        self._send(np.concatenate([decodes, prefills]), len(decodes), len(decodes), int(chunks.max()))

    def upload_mixed(self, rows: int, size: int) -> None:
        """Uploads any batch of few enough prefills so that every grid depends on `size` alone, as a graph needs.

        The padding is one more prefill. Sequences without rows take the places that are left over.
        """
        count, places = self._batch.count_sequences(rows), min(len(self._batch.context_lengths), size)
        order = np.full(places + MAX_GRAPH_PREFILLS + 1, places + MAX_GRAPH_PREFILLS + 1)
        chunks = self._stage(rows, np.array([size - rows] + [0] * (len(order) - count), np.int32))[:count]
        decodes, prefills = np.flatnonzero(chunks == 1), [*np.flatnonzero(chunks > 1), count]
        order[: len(decodes)], order[places : places + len(prefills)] = decodes, prefills
        self._send(order, len(decodes), places, size)

    def _stage(self, rows: int, padding: Indices) -> Indices:
        """`padding` has the rows of each sequence that follows the batch's own. Returns the rows of all of them."""
        batch, count, end = self._batch, self._batch.count_sequences(rows), rows + padding.sum()
        for buffers, blank in ((self._slot_buffers, -1), (self._by_row, 0)):
            for buffer in buffers:
                staged = self._staged_for(buffer)
                staged[:rows], staged[rows:end] = buffer[:rows], blank
        starts = self._staged_for(self._starts)[: count + len(padding) + 1]
        starts[: count + 1], starts[count + 1 :] = batch.row_starts[: count + 1], rows + np.cumsum(padding)
        lengths = self._staged_for(self._lengths)
        lengths[:count], lengths[count:] = batch.context_lengths[:count], 0
        if count:
            used = np.s_[:, :count, : blocks_for(int(lengths.max()))]
            self.tables[used] = self._gpu.upload(batch.block_tables[used])
        return np.diff(starts)

    def _send(self, order: Indices, decodes: int, places: int, longest_chunk: int) -> None:
        """`order` begins with the `places` for decodes, of which the first `decodes` are taken."""
        splits, spare = np.zeros(places, np.int32), self._gpu.sm_count
        splits[:decodes] = count_splits(self._staged_for(self._lengths)[order[:decodes]], spare)
        self._staged_for(self._order)[: len(order)] = order
        self._staged_for(self._split_starts)[1 : places + 1] = np.cumsum(splits)
        owners, total = self._staged_for(self._split_owners), splits.sum()
        owners[:total], owners[total:] = np.repeat(np.arange(places), splits), -1
        self._gpu.upload(self._staged, self._whole)
        self.sequences = Sequences(
            self.on_device(self._starts),
            self.on_device(self._lengths),
            self.on_device(self._order),
            places,
            len(order) - places,
            longest_chunk,
            self.on_device(self._split_starts),
            self.on_device(self._split_owners)[: places + spare],
        )

    def _staged_for(self, buffer: Indices) -> Indices:
        return self._copies[buffer.ctypes.data][0]
