"""The PyTorch ops, with the hot ones replaced by Triton kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from outlast.backends.batch import Batch, CacheLayer, Indices
from outlast.backends.cuda import matrices
from outlast.backends.cuda.kernels import attention, quantized, recurrence, rowwise
from outlast.backends.cuda.kernels.delta_chunks import delta_rule_in_chunks
from outlast.backends.cuda.kernels.experts import Stack, grouped_matmul, sort_pairs
from outlast.backends.cuda.kernels.packing import Packed
from outlast.backends.cuda.plain import GpuState, PlainOps
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.protocol import Activation, Experts, Scan
from outlast.backends.torch.int8_cache import stored_parts
from outlast.backends.torch.ops import LoadedModel
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common.gpu_verdict import Kernel

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _kernel(part: Kernel) -> Callable[[_Method], _Method]:
    """Marks an op that launches kernels. If the self-check has failed it, the method that it overrides runs instead."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def dispatch(ops: "PackedOps", *args: Any, **kwargs: Any) -> Any:
            if part in ops._on_gpu.parts.failed:
                return getattr(ops._twin, method.__name__)(*args, **kwargs)
            if intercept := ops._on_gpu.intercept:
                return intercept(part, method, ops, *args, **kwargs)
            return method(ops, *args, **kwargs)

        return cast(_Method, dispatch)

    return decorate


class PackedOps(PlainOps):
    """Replaces only the quantized matmuls. Vision encoders use these ops, since warm-up cannot know image shapes."""

    @functools.cached_property
    def _twin(self) -> PlainOps:
        return PlainOps(self._loaded, self._on_gpu, self._rows)

    def _packed_matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        if len(x) <= quantized.MAX_ROWS and self._on_gpu.parts.works("quantized_matmul"):
            return self._fused_matmul(x, matrix)
        return super()._packed_matmul(x, matrix)

    @_kernel("quantized_matmul")
    def _fused_matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrices.matmul(x, self._packed[matrix], self._gpu)

    @_kernel("dequantize")
    def _dequantize(self, weights: Packed, chosen: Tensor | None = None) -> Tensor:
        return quantized.dequantize(weights, self._loaded.dtype, chosen)


class TritonOps(PackedOps):
    def __init__(
        self, loaded: LoadedModel, on_gpu: GpuState, rows: int, adapter_slots: Indices | None, step: StepBuffers | None
    ) -> None:
        """`step` is given for the forward pass through the layers."""
        super().__init__(loaded, on_gpu, rows, adapter_slots)
        self._step, self._stacks = step, on_gpu.stacks

    @functools.cached_property
    def _twin(self) -> PlainOps:
        """Not this object, since one plain op may call another on a view that its kernel cannot take."""
        return PackedOps(self._loaded, self._on_gpu, self._rows)

    def indices(self, buffer: Indices) -> Tensor:
        return self._step.on_device(buffer)[: self._rows] if self._step else super().indices(buffer)

    @_kernel("experts")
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
            raise NotImplementedError(f"not all experts are quantized as {stacked[0].parts[0][0]} is")
        biases = [self._optional(matrix.bias) for matrix in stacked]
        return [
            Stack.of(alike[0].outputs, [(*part[1:], bias) for part, bias in zip(alike, biases, strict=True)])
            for alike in zip(*parts, strict=True)
        ]

    @_kernel("add_norm")
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        weight, bias = self._weights[norm.weight], self._optional(norm.bias)
        return rowwise.add_norm(residual, update, weight, bias, norm.eps, centered=norm.centered, groups=norm.groups)

    @_kernel("activate")
    def activate(self, x: Tensor, kind: Activation, *, gated: bool = False) -> Tensor:
        return rowwise.activate(x, kind, gated=gated)

    @_kernel("soft_cap")
    def soft_cap(self, x: Tensor, cap: float) -> None:
        rowwise.soft_cap(x, cap)

    @_kernel("rotate_and_store")
    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: CacheLayer, batch: Batch, norms: tuple[Norm, ...] = ()
    ) -> Tensor:
        spec, cache = self._loaded.caches[layer.group]
        if any(norm.centered or norm.bias or norm.eps != norms[0].eps for norm in norms):
            for part, norm in zip(self._heads_of(qkv, layer), norms, strict=False):
                part.copy_(PlainOps.add_norm(self, part, None, norm))
            norms = ()
        gains, eps = [self._weights[norm.weight] for norm in norms], norms[0].eps if norms else 0
        slots, kv_heads = self.indices(batch.slots[layer.group]), 0 if layer.is_borrowed else spec.kv_heads
        return rowwise.rotate_and_store(qkv, angles, gains, eps, slots, cache[layer.index], kv_heads)

    @_kernel("attention")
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
        )

    def _windows(self, x: Tensor, layer: CacheLayer, batch: Batch) -> Tensor:
        assert self._step
        assert layer.history is not None
        self._step.allows_graphs = False  # the ops that keep a history read the batch on the host
        if batch.count_sequences(len(x)):
            return super()._windows(x, layer, batch)
        return x[:, None].repeat(1, self._loaded.states[layer.history].spec.taps, 1)  # warm-up, on padding alone

    @_kernel("store_latents")
    def _store_latents(self, latents: Tensor, layer: CacheLayer, batch: Batch) -> None:
        cache, _ = stored_parts(self._loaded.caches[layer.group][1][layer.index])
        rowwise.store_latents(latents, self.indices(batch.slots[layer.group]), cache)

    @_kernel("convolve")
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
        assert self._step
        step, longest = self._step_states(batch), self._step.sequences.longest_chunk
        return recurrence.convolve(inputs, slots, *step, activates=activates, dilation=dilation, longest_chunk=longest)

    @_kernel("selective_scan")
    def selective_scan(self, xbc: Tensor, projected: Tensor, rule: Scan, layer: CacheLayer, batch: Batch) -> Tensor:
        spec, _, slots = self._loaded.states[layer.index]
        inputs = xbc, projected, self._weights[rule.a_log], self._weights[rule.dt_bias], self._weights[rule.skips]
        return recurrence.selective_scan(inputs, rule.step_range, spec, slots, *self._step_states(batch))

    @_kernel("delta_rule")
    def delta_rule(
        self, qkv: Tensor, gates: Tensor, a_log: Vector, dt_bias: Vector, layer: CacheLayer, batch: Batch
    ) -> Tensor:
        spec, _, slots = self._loaded.states[layer.index]
        inputs = qkv, gates, self._weights[a_log], self._weights[dt_bias]
        assert self._step
        rule = delta_rule_in_chunks if self._step.sequences.prefills else recurrence.delta_rule
        return rule(inputs, spec, slots, *self._step_states(batch))

    def _step_states(self, batch: Batch) -> tuple[tuple[Tensor, Tensor, Tensor], int]:
        assert self._step
        sequences, sources, saves = self._step.sequences, batch.state_sources, batch.state_saves
        indices = sequences.row_starts, self.indices(sources), self.indices(saves)
        return indices, sequences.decodes + sequences.prefills
