"""Olmo 3: its norms follow each block, and those of queries and keys span all the heads."""

from outlast.backends.protocol import Rotary
from outlast.models.decoder import Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, NormedAttention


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
        return NormedAttention(
            **vars(super().attention(name, index)),
            query_norm=self.norm(f"{name}.q_norm", self.heads * self.head_dim),
            key_norm=self.norm(f"{name}.k_norm", self.kv_heads * self.head_dim),
        )

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0

    def rotary(self, index: int) -> Rotary | None:
        return self.local_rotary(self.head_dim) if self.is_local(index) else super().rotary(index)
