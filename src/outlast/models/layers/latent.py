"""Multi-head latent attention (MLA), which caches one compressed vector per token for all heads."""

from dataclasses import dataclass

from outlast.backends.batch import Batch, CacheLayer
from outlast.backends.protocol import Array, Latents, Ops
from outlast.backends.weights import Matrix, Norm
from outlast.models.layers.blocks import Attention


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`qkv` makes the queries, then the latent vector, then the part of the key that RoPE rotates."""

    query_up: tuple[Norm, Matrix] | None  # if the queries are compressed too
    latents: Latents

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        assert angles is not None
        projected, first = ops.linear(x, self.qkv), self.qkv.outputs - self.cache.key_dim
        queries, latents = (ops.columns(projected, (run,)) for run in (range(first), range(first, self.qkv.outputs)))
        if self.query_up:
            norm, up = self.query_up
            queries = ops.linear(ops.add_norm(queries, None, norm), up)
        heads = ops.latent_attention(queries, latents, angles, self.latents, layer, batch, self.scale)
        return ops.linear(heads, self.output)

    def store(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> None:
        self(ops, x, angles, layer, batch)  # one op both stores and attends
