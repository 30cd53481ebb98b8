"""Records a pass of model code as a native program, which then runs in one call."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.backends.batch import Batch, CacheLayer, CacheSpec, Indices
from outlast.backends.cpu.memory import round_up
from outlast.backends.cpu.weight_file import PackedWeights
from outlast.backends.protocol import Ops
from outlast.backends.weights import Matrix, Vector


class Rows:
    """A claim on a buffer. Once model code drops it, later operations reuse the buffer."""

    def __init__(self, buffer: NDArray[np.float32]) -> None:
        self.buffer = buffer
        self.width: int = buffer.shape[1]


class GroupCache(NamedTuple):
    spec: CacheSpec
    halves: NDArray[np.uint16]  # [blocks, layers, kv_heads, keys and values, elements]


class Recorder:
    """The native `Ops`, and the `Recording` that they leave behind."""

    def __init__(
        self,
        device: _native.Device,
        weights: PackedWeights,
        caches: Sequence[GroupCache],
        function: Callable[[Ops[Rows]], Rows],
        max_rows: int,
    ) -> None:
        self._program = _native.Program(device)
        self._weights, self._caches, self._max_rows = weights, caches, max_rows
        self._spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self.output = function(self)

    def run(self, rows: int) -> None:
        self._program.run(rows)

    def _new(self, width: int) -> Rows:
        spare = self._spare[width]
        if not spare:
            size = self._max_rows * width
            memory = np.zeros(size + 16, np.float32)
            skip = (round_up(memory.ctypes.data, 64) - memory.ctypes.data) // 4
            spare.append(memory[skip : skip + size].reshape(-1, width))
        rows = Rows(spare.pop())
        weakref.finalize(rows, spare.append, rows.buffer)
        return rows

    def embed(self, table: Matrix, token_ids: Indices) -> Rows:
        out = self._new(table.inputs)
        self._program.embed(self._weights.matrix(table), token_ids, out.buffer)
        return out

    def gather(self, x: Rows, rows: Indices) -> Rows:
        out = self._new(x.width)
        self._program.gather(x.buffer, rows, out.buffer)
        return out

    def linear(self, x: Rows, weights: Matrix) -> Rows:
        out = self._new(weights.outputs)
        bias = self._weights.vector(weights.bias) if weights.bias else None
        self._program.linear(x.buffer, self._weights.matrix(weights), bias, out.buffer)
        return out

    def add_rms_norm(self, residual: Rows, update: Rows | None, weight: Vector, eps: float) -> Rows:
        out = self._new(residual.width)
        added = update.buffer if update else None
        self._program.add_rms_norm(residual.buffer, added, self._weights.vector(weight), eps, out.buffer)
        return out

    def gated_silu(self, gate_up: Rows) -> Rows:
        out = self._new(gate_up.width // 2)
        self._program.gated_silu(gate_up.buffer, out.buffer)
        return out

    def rotary_angles(self, positions: Indices, frequencies: NDArray[np.float32]) -> Rows:
        out = self._new(2 * len(frequencies))
        self._program.rotary_angles(positions, frequencies, out.buffer)
        return out

    def rotate_and_store(self, qkv: Rows, angles: Rows, layer: CacheLayer, batch: Batch) -> Rows:
        spec, halves = self._caches[layer.group]
        out = self._new(qkv.width - 2 * spec.kv_heads * spec.head_dim)
        self._program.rotate_and_store(
            qkv.buffer, angles.buffer, halves[:, layer.index], spec.head_dim, batch.slots[layer.group], out.buffer
        )
        return out

    def attention(self, queries: Rows, layer: CacheLayer, batch: Batch, scale: float) -> Rows:
        spec, halves = self._caches[layer.group]
        out = self._new(queries.width)
        self._program.attention(
            queries.buffer,
            halves[:, layer.index],
            spec.head_dim,
            batch.row_starts,
            batch.context_lengths,
            batch.block_tables[layer.group],
            scale,
            out.buffer,
        )
        return out
