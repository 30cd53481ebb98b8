"""The plain operations, with the hot ones replaced."""

from collections.abc import Mapping

from torch import Tensor

from outlast.backends.batch import Batch, CacheLayer, Indices
from outlast.backends.cuda import matrices
from outlast.backends.cuda.card import Card
from outlast.backends.cuda.kernels import attention, rowwise
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.protocol import Activation
from outlast.backends.torch.ops import Resident, TorchOps
from outlast.backends.weights import Matrix, Norm


class PackedOps(TorchOps):
    """With only the products replaced. A tower runs on these, since the start cannot foresee its pictures' shapes."""

    def __init__(
        self,
        resident: Resident,
        card: Card,
        packed: Mapping[Matrix, list[matrices.Part]],
        rows: int | None = None,
        adapter_slots: Indices | None = None,
    ) -> None:
        super().__init__(resident, rows, adapter_slots)
        self._card, self._packed = card, packed

    def _product(self, x: Tensor, weights: Matrix) -> Tensor:
        if weights not in self._packed:
            return super()._product(x, weights)
        out, bias = matrices.product(x, self._packed[weights], self._card), self._bias(weights)
        return out if bias is None else out.add_(bias)

    def _rows_of(self, table: Matrix, ids: Tensor) -> Tensor:
        if table not in self._packed:
            return super()._rows_of(table, ids)
        return matrices.rows_of(self._packed[table], ids, self._resident.dtype)


class TritonOps(PackedOps):
    step: StepBuffers | None = None  # set for the pass over the layers

    def _indices(self, buffer: Indices) -> Tensor:
        return self.step.on_device(buffer)[: self._rows] if self.step else super()._indices(buffer)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        bias = self._weights[norm.bias] if norm.bias else None
        return rowwise.add_norm(residual, update, self._weights[norm.weight], bias, norm.eps, centered=norm.centered)

    def activate(self, x: Tensor, kind: Activation, *, gated: bool = False) -> Tensor:
        return rowwise.activate(x, kind, gated=gated)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        rowwise.soft_cap(x, cap)

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        layer: CacheLayer,
        batch: Batch,
        norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        spec, cache = self._resident.caches[layer.group]
        if norms and any(norm.centered or norm.bias or norm.eps != norms[0].eps for norm in norms):
            heads = qkv.view(len(qkv), -1, spec.head_dim).tensor_split([-2 * spec.kv_heads, -spec.kv_heads], dim=1)
            for part, norm in zip(heads, norms, strict=False):
                part.copy_(super().add_norm(part, None, norm))
            norms = None
        gains = (self._weights[norms[0].weight], self._weights[norms[1].weight]) if norms else None
        slots = self._indices(batch.slots[layer.group])
        return rowwise.rotate_and_store(qkv, angles, gains, norms[0].eps if norms else 0, slots, cache[layer.index])

    def attention(self, queries: Tensor, layer: CacheLayer, batch: Batch, scale: float, soft_cap: float = 0) -> Tensor:
        assert self.step
        spec, cache = self._resident.caches[layer.group]
        return attention.attention(
            *(queries, cache[layer.index], self.step.tables[layer.group], self.step.sequences),
            scale=scale,
            soft_cap=soft_cap,
            window=spec.window,
            processors=self._card.processors,
        )
