"""Olmo 3: its norms follow each block, and those of queries and keys span all the heads."""

from collections.abc import Mapping
from dataclasses import dataclass

from outlast.backends.batch import Batch
from outlast.backends.protocol import Array, Ops, Rotary
from outlast.backends.weights import Norm, Vector
from outlast.models.decoder import Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention

_SHUT = -60.0  # its sigmoid is lost beside any float32
_ZERO = Vector.of("", 1)


@dataclass(frozen=True, kw_only=True)
class _NormedAttention(Attention):
    query_norm: Norm
    key_norm: Norm
    zero: Vector = _ZERO

    def heads_of(self, ops: Ops[Array], projected: Array, batch: Batch) -> Array:
        queries, keys = self.query_norm.weight.size, self.key_norm.weight.size
        places = range(queries), range(queries, queries + keys), range(queries + keys, queries + 2 * keys)
        q, k, v = (ops.columns(projected, (place,)) for place in places)
        parts = ops.add_norm(q, None, self.query_norm), ops.add_norm(k, None, self.key_norm), v
        self._join(ops, dict(zip(places, parts, strict=True)), projected, batch)
        return projected

    def _join(self, ops: Ops[Array], parts: Mapping[range, Array], out: Array, batch: Batch) -> None:
        """Writes each part to its columns. A recorded step has no op for that, so each is widened, masked and added."""
        dim, heads = self.cache.head_dim, range(0, self.qkv.outputs, self.cache.head_dim)
        # RoPE's table at frequency 0 is a constant: one head whose sigmoid is 0, and one whose sigmoid is 1/2.
        constants = ops.rotary_angles(batch.rotary_positions, Rotary((0.0,) * dim, (0,) * dim, _SHUT))
        ops.scale(out, self.zero)
        for place, part in parts.items():
            mask = ops.columns(constants, tuple(range(dim, 2 * dim) if head in place else range(dim) for head in heads))
            starts = (head - place.start if head in place else 0 for head in heads)
            ops.add(out, ops.gate(mask, "sigmoid", ops.columns(part, tuple(range(at, at + dim) for at in starts))))
        ops.add(out, out)


class Olmo3(Family):
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096}

    def layer(self, name: str, index: int) -> Layer:
        return Layer(
            attention_norm=None,
            attention=self.attention(f"{name}.self_attn", index),
            attention_output_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp_norm=None,
            mlp=self.mlp(f"{name}.mlp"),
            mlp_output_norm=self.norm(f"{name}.post_feedforward_layernorm"),
        )

    def attention(self, name: str, index: int) -> Attention:
        return _NormedAttention(
            **vars(super().attention(name, index)),
            query_norm=self.norm(f"{name}.q_norm", self.heads * self.head_dim),
            key_norm=self.norm(f"{name}.k_norm", self.kv_heads * self.head_dim),
        )

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0

    def rotary(self, index: int) -> Rotary | None:
        return self.local_rotary(self.head_dim) if self.is_local(index) else super().rotary(index)
