"""Liquid's LFM2: gated short convolutions between attention layers, dense or MoE."""

from dataclasses import replace

from outlast.backends.protocol import SigmoidRouting
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks
from outlast.common.ipc.worker_config import ModelSource
from outlast.common.sizes import round_up
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, FeedForward, Mlp, mlp_of
from outlast.models.layers.mixtures import SigmoidMixture
from outlast.models.layers.recurrent import short_convolution_of


class Lfm2(Family):
    defaults = {
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    }

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        older = {"tie_word_embeddings": "tie_embedding", "intermediate_size": "block_ff_dim"}
        self.config = self.config.new_child({new: self.config[old] for new, old in older.items() if old in self.config})

    def describe(self) -> Decoder:
        for entry, only in (("block_use_swiglu", True), ("hidden_act", "silu")):
            checks.one_of(f"{entry} in config.json", self.config.get(entry, only), (only,))
        return replace(super().describe(), final_norm=self.norm(f"{self.prefix()}embedding_norm"))

    def layer(self, name: str, index: int) -> Layer:
        taps, bias = self.config.size("conv_L_cache"), bool(self.config.get("conv_bias"))
        return Layer(
            attention_norm=self.norm(f"{name}.operator_norm"),
            attention=self.attention(f"{name}.self_attn", index)
            if self._attends(index)
            else short_convolution_of(f"{name}.conv", self.hidden_size, taps, bias=bias),
            mlp_norm=self.norm(f"{name}.ffn_norm"),
            mlp=self.feed_forward(f"{name}.feed_forward", index),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm.rms(name, size or self.hidden_size, self.config.number("norm_eps"))

    def attention(self, name: str, index: int) -> Attention:
        return replace(
            super().attention(name, index),
            head_norms=tuple(self.norm(f"{name}.{part}_layernorm", self.head_dim) for part in "qk"),
            output=Matrix.of({f"{name}.out_proj": self.hidden_size}, self.heads * self.head_dim),
        )

    def feed_forward(self, name: str, index: int) -> FeedForward:
        config, inner = self.config, self.config.size("intermediate_size")
        if config.get("block_auto_adjust_ff_dim"):
            inner = 2 * inner // 3
            if config.get("block_ffn_dim_multiplier") is not None:
                inner = round_up(
                    int(config.number("block_ffn_dim_multiplier") * inner), config.size("block_multiple_of")
                )
        return self.mlp(name, inner)

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        sizes = self.hidden_size, inner or self.config.size("intermediate_size"), self.hidden_size
        return mlp_of(name, "w1 w3 w2", sizes, "silu", bias=False)

    def _attends(self, index: int) -> bool:
        if types := self.config.get("layer_types"):
            return bool(checks.one_of("layer_types in config.json", types[index], ("conv", "full_attention")) != "conv")
        indexes = self.config.get("full_attn_idxs")
        return indexes is None or index in indexes


class Lfm2Moe(Lfm2):
    defaults = {"num_dense_layers": 2, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1}

    def feed_forward(self, name: str, index: int) -> FeedForward:
        if index < self.config.number("num_dense_layers"):
            return self.mlp(name)
        count, top_k = self.expert_counts()
        routing = SigmoidRouting(
            bias=Vector.of(f"{name}.expert_bias", count) if self.config.get("use_expert_bias") else None,
            renormalizes=bool(self.config.get("norm_topk_prob")),
            scale=self.config.number("routed_scaling_factor"),
            eps=1e-6,
        )
        return SigmoidMixture(
            self.router(f"{name}.gate", count), routing, self.experts(f"{name}.experts", count, top_k)
        )
