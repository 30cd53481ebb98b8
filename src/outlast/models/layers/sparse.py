"""Qwen's sparse attention (QSA), in which a small indexer chooses the groups of tokens that each query attends to."""

from dataclasses import dataclass

from outlast.backends.batch import Batch, CacheLayer, StateSpec
from outlast.backends.protocol import Array, Ops
from outlast.backends.weights import Matrix, Norm
from outlast.models.layers.blocks import Attention


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """Its `cache` must have an `index`. It has no window, soft cap or sinks."""

    indexer: Matrix  # makes each of the indexer's queries, then its one key
    indexer_norms: tuple[Norm, Norm]  # of those queries, and of the pooled keys

    @property
    def history(self) -> StateSpec:
        """The keys that are not pooled yet, each with its RoPE angles."""
        assert self.cache.index
        assert self.rotary
        return StateSpec.of_convolution(
            self.cache.index.dim + 2 * len(self.rotary.frequencies), self.cache.index.group_tokens
        )

    def attend(
        self, ops: Ops[Array], x: Array, queries: Array, angles: Array | None, layer: CacheLayer, batch: Batch
    ) -> Array:
        assert angles is not None
        projected = ops.linear(x, self.indexer)
        return ops.sparse_attention(queries, projected, angles, self.indexer_norms, layer, batch, self.scale)
