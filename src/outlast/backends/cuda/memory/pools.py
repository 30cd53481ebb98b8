"""KV blocks or recurrent states that the next worker inherits, each with a checksum that the GPU computes.

The host runs ahead of the GPU, so it may record a row's hash before the row is written. So each checksum includes
a stamp, which the host notes as it queues the step. A row whose step never ended then has the wrong checksum.
"""

import mmap
import os
import time

import numpy as np
import torch
from numpy.typing import NDArray

from outlast.backends.batch import NO_STATE, Batch, Indices
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.memory.keeper import Region
from outlast.backends.protocol import RECORD_BYTES, CacheMemory
from outlast.common.ipc.messages import BLOCK_TOKENS

CHECKSUM_BYTES = 8
_SUMMED_AT_ONCE = 32 << 20  # bytes, which are copied first


class KeptPool:
    def __init__(self, gpu: Gpu, region: Region, count: int, each_bytes: int) -> None:
        self._gpu, self.rows = gpu, region.memory[: count * each_bytes].view(count, each_bytes)
        self._words, self._checksums = self.rows.view(torch.int64), region.memory[self.rows.numel() :].view(torch.int64)
        os.ftruncate(region.notes_fd, count * (RECORD_BYTES + CHECKSUM_BYTES))
        records, stamps = np.split(np.frombuffer(mmap.mmap(region.notes_fd, 0), np.uint8), [count * RECORD_BYTES])
        self._stamps: NDArray[np.int64] = stamps.view(np.int64)
        # The host has none of a row's bytes, so the prefix cache's own checksum covers only the record.
        self.memory = CacheMemory(np.zeros((count, 0), np.uint8), records.reshape(count, RECORD_BYTES))
        if region.is_inherited:
            is_intact = self._words.sum(1) + gpu.upload(self._stamps) == self._checksums
            self.memory.records[~is_intact.cpu().numpy()] = 0

    def seal(self, rows: Indices) -> None:
        """Queues the checksums of rows that the step just queued completes."""
        self._stamps[rows] = stamp = time.monotonic_ns()
        step = max(_SUMMED_AT_ONCE // self.rows.shape[1], 1)
        for start in range(0, len(rows), step):
            chosen = self._gpu.upload(rows[start : start + step].astype(np.int64))
            self._checksums.index_copy_(0, chosen, self._words.index_select(0, chosen).sum(1) + stamp)


def filled_blocks(batch: Batch, rows: int) -> Indices:
    slots = batch.slots[:, :rows]
    blocks: Indices = slots[slots % BLOCK_TOKENS == BLOCK_TOKENS - 1] // BLOCK_TOKENS
    return blocks


def snapshots(batch: Batch, rows: int) -> Indices:
    """The slots that may become snapshots: those saved at the end of a block, and not in place."""
    saves, ends_block = batch.state_saves[:rows], batch.positions[:rows] % BLOCK_TOKENS == BLOCK_TOKENS - 1
    chosen: Indices = saves[ends_block & (saves != NO_STATE) & (saves != batch.state_sources[:rows])]
    return chosen
