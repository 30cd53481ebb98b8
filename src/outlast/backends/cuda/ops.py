"""The PyTorch ops, with the hot ones replaced by Triton kernels."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from outlast.backends.batch import Batch, CacheLayer, Indices
from outlast.backends.cuda import matrices
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels import attention, recurrence, rowwise
from outlast.backends.cuda.kernels.experts import Stack, grouped_matmul, sort_pairs
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.protocol import Activation, Experts, Scan
from outlast.backends.torch.ops import LoadedModel, TorchOps
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common.errors import InvalidInputError


@dataclass
class GpuState:
    """The GPU, and what it holds beside the unquantized weights: quantized matrices and experts' address tables."""

    gpu: Gpu
    packed: dict[Matrix, list[matrices.Part]] = field(default_factory=dict)
    stacks: dict[Experts, list[list[Stack]]] = field(default_factory=dict)  # up, and down


class PackedOps(TorchOps):
    """Replaces only the quantized matmuls. Vision encoders use these ops, since warm-up cannot know image shapes."""

    def __init__(
        self, loaded: LoadedModel, on_gpu: GpuState, rows: int | None = None, adapter_slots: Indices | None = None
    ) -> None:
        super().__init__(loaded, rows, adapter_slots)
        self._gpu, self._packed, self._stacks = on_gpu.gpu, on_gpu.packed, on_gpu.stacks

    def _matmul(self, x: Tensor, weights: Matrix) -> Tensor:
        if weights not in self._packed:
            return super()._matmul(x, weights)
        out, bias = matrices.matmul(x, self._packed[weights], self._gpu), self._optional(weights.bias)
        return out if bias is None else out.add_(bias)

    def _rows_of(self, table: Matrix, ids: Tensor) -> Tensor:
        if table not in self._packed:
            return super()._rows_of(table, ids)
        return matrices.rows_of(self._packed[table], ids, self._loaded.dtype)


class TritonOps(PackedOps):
    def __init__(
        self, loaded: LoadedModel, on_gpu: GpuState, rows: int, adapter_slots: Indices | None, step: StepBuffers | None
    ) -> None:
        """`step` is given for the forward pass through the layers."""
        super().__init__(loaded, on_gpu, rows, adapter_slots)
        self._step = step

    def indices(self, buffer: Indices) -> Tensor:
        return self._step.on_device(buffer)[: self._rows] if self._step else super().indices(buffer)

    def experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        if experts not in self._stacks:
            self._stacks[experts] = [self._stacks_of(experts.up), self._stacks_of(experts.down)]
        (weights, chosen), (up, down) = routes.chunk(2, dim=1), self._stacks[experts]
        by_expert = sort_pairs(chosen.int(), len(experts.up))
        parts = grouped_matmul(self._activated(grouped_matmul(x, up, by_expert), experts), down, by_expert)
        return torch.bmm(weights[:, None].to(x.dtype), parts.view(len(x), experts.top_k, -1))[:, 0]

    def _stacks_of(self, stacked: tuple[Matrix, ...]) -> list[Stack]:
        parts = [
            self._packed.get(matrix) or [matrices.Part(slice(0, matrix.outputs), self._weights[matrix])]
            for matrix in stacked
        ]
        if any([part.form for part in own] != [part.form for part in parts[0]] for own in parts):
            name = stacked[0].parts[0][0]
            raise InvalidInputError(f"On a GPU, all experts of a layer must be quantized as {name} is.", "model")
        biases = [self._optional(matrix.bias) for matrix in stacked]
        return [
            Stack.of(alike[0].outputs, [(*part[1:], bias) for part, bias in zip(alike, biases, strict=True)])
            for alike in zip(*parts, strict=True)
        ]

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        weight, bias = self._weights[norm.weight], self._optional(norm.bias)
        return rowwise.add_norm(residual, update, weight, bias, norm.eps, centered=norm.centered, groups=norm.groups)

    def activate(self, x: Tensor, kind: Activation, *, gated: bool = False) -> Tensor:
        return rowwise.activate(x, kind, gated=gated)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        rowwise.soft_cap(x, cap)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: CacheLayer, batch: Batch, norms: tuple[Norm, ...] = ()
    ) -> Tensor:
        spec, cache = self._loaded.caches[layer.group]
        if any(norm.centered or norm.bias or norm.eps != norms[0].eps for norm in norms):
            for part, norm in zip(self._heads_of(qkv, layer), norms, strict=False):
                part.copy_(super().add_norm(part, None, norm))
            norms = ()
        gains, eps = [self._weights[norm.weight] for norm in norms], norms[0].eps if norms else 0
        slots, kv_heads = self.indices(batch.slots[layer.group]), 0 if layer.is_borrowed else spec.kv_heads
        return rowwise.rotate_and_store(qkv, angles, gains, eps, slots, cache[layer.index], kv_heads)

    def attention(
        self,
        queries: Tensor,
        layer: CacheLayer,
        batch: Batch,
        scale: float,
        soft_cap: float = 0,
        *,
        sinks: Vector | None = None,
        is_bidirectional: bool = False,
    ) -> Tensor:
        assert self._step
        spec, cache = self._loaded.caches[layer.group]
        return attention.attention(
            *(queries, cache[layer.index], self._step.tables[layer.group], self._step.sequences),
            scale=scale,
            soft_cap=soft_cap,
            window=spec.window,
            rotated_dim=spec.rotated_dim,
            sinks=self._optional(sinks),
            visible_ends=self.indices(batch.visible_ends) if is_bidirectional else None,
            sm_count=self._gpu.sm_count,
        )

    def _windows(self, x: Tensor, layer: CacheLayer, batch: Batch) -> Tensor:
        assert self._step
        assert layer.history is not None
        self._step.allows_graphs = False  # the ops that keep a history read the batch on the host
        if batch.count_sequences(len(x)):
            return super()._windows(x, layer, batch)
        return x[:, None].repeat(1, self._loaded.states[layer.history].spec.taps, 1)  # warm-up, on padding alone

    def _store_latents(self, latents: Tensor, layer: CacheLayer, batch: Batch) -> None:
        cache = self._loaded.caches[layer.group][1][layer.index]
        rowwise.store_latents(latents, self.indices(batch.slots[layer.group]), cache)

    def _convolve(
        self,
        x: Tensor,
        weights: Vector,
        bias: Vector | None,
        layer: CacheLayer,
        batch: Batch,
        *,
        activates: bool,
        dilation: int = 1,
    ) -> Tensor:
        inputs, slots = (x, self._weights[weights], self._optional(bias)), self._loaded.states[layer.index].inputs
        return recurrence.convolve(inputs, slots, *self._step_states(batch), activates=activates, dilation=dilation)

    def selective_scan(self, xbc: Tensor, projected: Tensor, rule: Scan, layer: CacheLayer, batch: Batch) -> Tensor:
        spec, _, slots = self._loaded.states[layer.index]
        inputs = xbc, projected, self._weights[rule.a_log], self._weights[rule.dt_bias], self._weights[rule.skips]
        return recurrence.selective_scan(inputs, rule.step_range, spec, slots, *self._step_states(batch))

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, a_log: Vector, dt_bias: Vector, layer: CacheLayer, batch: Batch
    ) -> Tensor:
        spec, _, slots = self._loaded.states[layer.index]
        inputs = qkv, gates, self._weights[a_log], self._weights[dt_bias]
        return recurrence.delta_rule(inputs, spec, slots, *self._step_states(batch))

    def _step_states(self, batch: Batch) -> tuple[tuple[Tensor, Tensor, Tensor], int]:
        assert self._step
        sequences, sources, saves = self._step.sequences, batch.state_sources, batch.state_saves
        indices = sequences.row_starts, self.indices(sources), self.indices(saves)
        return indices, sequences.decodes + sequences.prefills
