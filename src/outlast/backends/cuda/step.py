"""A step's input buffers on the device. CUDA graphs hold their addresses, so every step reuses the same memory."""

import numpy as np
import torch
from torch import Tensor

from outlast.backends.batch import Batch, Indices
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels.attention import Sequences, count_splits
from outlast.common.cache_geometry import blocks_for
from outlast.common.sizes import round_up

_ALIGNMENT = 4  # in int32s: Triton specializes on 16-byte alignment


class StepBuffers:
    """All buffers but the block tables share one allocation, and are uploaded in one copy."""

    sequences: Sequences

    def __init__(self, batch: Batch, device: Gpu) -> None:
        self._batch, self._device = batch, device
        self.allows_graphs = True  # until an op finds otherwise, during warm-up
        self._order = np.zeros_like(batch.context_lengths)
        self._split_starts = np.zeros_like(batch.row_starts)
        self._split_owners = np.zeros(len(self._order) + device.sm_count, np.int32)
        self._slot_buffers = [*batch.slots, batch.state_sources, batch.state_saves]  # padded with -1, which is no slot
        self._by_row = [batch.token_ids, batch.positions, batch.rotary_positions, batch.is_long, batch.visible_ends]
        buffers = [*self._slot_buffers, *self._by_row, batch.row_starts, batch.context_lengths, self._order]
        buffers += self._split_starts, self._split_owners
        self._staged = np.zeros(sum(round_up(buffer.size, _ALIGNMENT) for buffer in buffers), np.int32)
        self._whole = torch.zeros(len(self._staged), dtype=torch.int32, device=device.place)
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
        """Uploads the batch. Each padding row is a sequence with no context that writes nothing to the cache."""
        batch, count = self._batch, self._batch.count_sequences(rows)
        for buffers, blank in ((self._slot_buffers, -1), (self._by_row, 0)):
            for buffer in buffers:
                staged = self._staged_for(buffer)
                staged[:rows], staged[rows : rows + padding] = buffer[:rows], blank
        starts = self._staged_for(batch.row_starts)[: count + padding + 1]
        starts[:count], starts[count:] = batch.row_starts[:count], np.arange(rows, rows + padding + 1)
        lengths = self._staged_for(batch.context_lengths)[: count + padding]
        lengths[:count], lengths[count:] = batch.context_lengths[:count], 0
        self._send(np.diff(starts))
        if count:
            used = np.s_[:, :count, : blocks_for(int(lengths.max()))]
            self.tables[used] = self._device.upload(batch.block_tables[used])

    def upload_dummy_prefill(self) -> None:
        """Uploads a two-token prefill for warm-up, which neither reads nor writes the cache."""
        self._staged[:] = 0
        for slots in self._slot_buffers:
            self._staged_for(slots)[:2] = -1
        self._staged_for(self._batch.row_starts)[1] = 2
        self._send(np.array([2]))

    def _send(self, chunks: Indices) -> None:
        """`chunks` has each sequence's number of rows."""
        order, decodes, spare = np.argsort(chunks > 1, kind="stable"), int((chunks == 1).sum()), self._device.sm_count
        splits = count_splits(self._staged_for(self._batch.context_lengths)[order[:decodes]], spare)
        self._staged_for(self._order)[: len(chunks)] = order
        self._staged_for(self._split_starts)[1 : decodes + 1] = np.cumsum(splits)
        owners, total = self._staged_for(self._split_owners), splits.sum()
        owners[:total], owners[total:] = np.repeat(np.arange(decodes), splits), -1
        self._device.upload(self._staged, self._whole)
        self.sequences = Sequences(
            self.on_device(self._batch.row_starts),
            self.on_device(self._batch.context_lengths),
            self.on_device(self._order),
            decodes,
            len(chunks) - decodes,
            int(chunks.max()),
            self.on_device(self._split_starts),
            self.on_device(self._split_owners)[: decodes + spare],
        )

    def _staged_for(self, buffer: Indices) -> Indices:
        return self._copies[buffer.ctypes.data][0]
