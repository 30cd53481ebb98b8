"""Gemma 2, the text model of Gemma 3, and EmbeddingGemma."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from outlast.backends.protocol import Activation, Rotary
from outlast.backends.weights import Norm
from outlast.common.ipc.worker_config import PoolingMode
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, EncoderAttention


class Gemma2(Family):
    defaults = {
        "vocab_size": 256000,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def describe(self) -> Decoder:
        cap = self.config.number("final_logit_softcapping", 0)
        return replace(super().describe(), embedding_scale=self.hidden_size**0.5, logit_cap=cap, overflows_float16=True)

    def layer(self, name: str, index: int) -> Layer:
        return replace(
            super().layer(name, index),
            attention_output_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp_norm=self.norm(f"{name}.pre_feedforward_layernorm"),
            mlp_output_norm=self.norm(f"{name}.post_feedforward_layernorm"),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm.rms(name, size or self.hidden_size, self.config.number("rms_norm_eps"), plus=1)

    def attention(self, name: str, index: int) -> Attention:
        return replace(
            super().attention(name, index),
            scale=self.config.number("query_pre_attn_scalar") ** -0.5,
            soft_cap=self.config.number("attn_logit_softcapping", 0),
        )

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def activation(self) -> Activation:
        return self.config.activation("hidden_activation")


class Gemma3(Gemma2):
    defaults = {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    @classmethod
    def is_encoder(cls, config: Mapping[str, Any]) -> bool:
        return bool(config.get("use_bidirectional_attention"))

    def pooling_mode(self) -> PoolingMode:
        return "mean" if self.is_encoder(self.config) else super().pooling_mode()

    def describe(self) -> Decoder:
        return replace(super().describe(), unused_tensors=(r"\bvision_tower\.", r"\bmulti_modal_projector\."))

    def context_length(self) -> int:
        return self.config.size("max_position_embeddings")  # already includes the linear RoPE scaling

    def attention(self, name: str, index: int) -> Attention:
        causal = replace(super().attention(name, index), head_norms=self.head_norms(name), soft_cap=0)
        if not self.is_encoder(self.config):
            return causal
        reach = self.config.size("sliding_window") // 2 if self.is_local(index) else 0
        return EncoderAttention(**vars(causal), reach=reach)

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.size("sliding_window_pattern") != 0

    def rotary(self, index: int) -> Rotary | None:
        return self.local_rotary(self.head_dim) if self.is_local(index) else super().rotary(index)
