"""Text encoders of BERT's kind, and the base of their families."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outlast.backends.batch import Batch, CacheSpec
from outlast.backends.protocol import Array, Ops, Rotary
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common.ipc.worker_config import PoolingMode
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import EncoderAttention, Mlp


@dataclass(frozen=True, kw_only=True)
class Encoder(Decoder):
    """A stack of layers with `EncoderAttention`. Its `head` is the embedding, and is never run."""

    type_embedding: Matrix | None = None
    embedding_norm: Norm | None = None
    padding_id: int | None = None  # RoBERTa's positions count from one past this id, and skip that token

    def write_positions(self, batch: Batch, rows: slice, second_start: int | None) -> None:
        """Writes what the embeddings read for a sequence's rows, beside its token ids."""
        batch.token_types[rows] = 0
        if second_start is not None and self.type_embedding and self.type_embedding.outputs > 1:
            batch.token_types[rows][second_start:] = 1
        if self.padding_id is not None:
            is_text = batch.token_ids[rows] != self.padding_id
            batch.positions[rows] = np.cumsum(is_text) * is_text + self.padding_id

    def _embedded(self, ops: Ops[Array], batch: Batch) -> Array:
        rows = super()._embedded(ops, batch)
        if self.type_embedding:
            ops.add(rows, ops.embed(self.type_embedding, batch.token_types))
        return ops.add_norm(rows, None, self.embedding_norm) if self.embedding_norm else rows


@dataclass(frozen=True, kw_only=True)
class PostNormLayer(Layer):
    """Each norm is that of the block's input, as in a decoder, but its output replaces the residual too."""

    attention_norm: Norm
    mlp_norm: Norm
    mlp: Mlp


@dataclass(frozen=True, kw_only=True)
class PostNormEncoder(Encoder):
    layers: tuple[PostNormLayer, ...]

    def hidden_states(self, ops: Ops[Array], batch: Batch, *, defers_mlp: bool = False) -> Array:
        angles, x = self._angles(ops, batch), self._embedded(ops, batch)
        update = ops.embed(self.position_embedding, batch.positions) if self.position_embedding else None
        for layer, place in zip(self.layers, self.cache_layout.places, strict=True):
            x = ops.add_norm(x, update, layer.attention_norm)
            x = ops.add_norm(x, layer.attention(ops, x, angles[layer.attention.rotary], place, batch), layer.mlp_norm)
            update = layer.mlp(ops, x)
        return ops.add_norm(x, update, self.final_norm)


class EncoderFamily(Family):
    @classmethod
    def is_encoder(cls, config: Mapping[str, Any]) -> bool:
        return True

    def pooling_mode(self) -> PoolingMode:
        return "cls"

    def unused_heads(self) -> tuple[str, ...]:
        return (r"(^|\.)(cls|pooler|lm_head|head|decoder|(pre_)?classifier)\.", "^vocab_", r"\.token_type_ids$")

    def context_length(self) -> int:
        return self.config.size("max_position_embeddings")

    def table(self, name: str, rows: int) -> Matrix:
        """A small embedding, which is never quantized."""
        return replace(Matrix.of({name: rows}, self.hidden_size), is_delicate=True)

    def layer_norm(self, name: str, eps: float, *, bias: bool = True) -> Norm:
        gain, shift = ("gamma", "beta") if f"{name}.gamma" in self.source.tensors else ("weight", "bias")
        size = self.hidden_size
        return Norm(Vector.of(f"{name}.{gain}", size), eps, Vector.of(f"{name}.{shift}", size) if bias else None, True)

    def encoder_attention(self, name: str, modules: str, bias: bool, rotary: Rotary | None = None) -> EncoderAttention:
        """`modules` names the projections of queries, keys and values, or the fused one, and then the output's."""
        (*inputs, output), width = modules.split(), self.heads * self.head_dim
        return EncoderAttention(
            qkv=Matrix.of({f"{name}.{each}": 3 * width // len(inputs) for each in inputs}, self.hidden_size, bias),
            output=Matrix.of({f"{name}.{output}": self.hidden_size}, width, bias),
            cache=CacheSpec(self.heads, self.head_dim),
            scale=self.head_dim**-0.5,
            rotary=rotary,
        )
