"""DeepSeek-V3 and R1, and GLM-4.7-Flash: latent attention, and experts behind a sigmoid router."""

import math
from dataclasses import replace

from outlast.backends.batch import MAX_HEAD_DIM, CacheSpec
from outlast.backends.protocol import Latents, Rotary
from outlast.backends.weights import Absorbed, Matrix, Norm, Vector
from outlast.common import checks
from outlast.models.decoder import Decoder, Predictor
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, FeedForward
from outlast.models.layers.latent import LatentAttention
from outlast.models.layers.mixtures import SigmoidMixture, WithSharedExpert, grouped_routing, routed_expert_counts
from outlast.models.layers.rotary import rotary_of

_LATENT_EPS = 1e-6  # whatever rms_norm_eps is, as in transformers


class DeepseekV3(Family):
    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }

    def describe(self) -> Decoder:
        checks.one_of("moe_layer_freq in config.json", self.config.get("moe_layer_freq", 1), (1,))
        first, count = self.layer_count(), self.config.get("num_nextn_predict_layers") or 1
        extra = range(first, first + checks.integer("num_nextn_predict_layers in config.json", count, 1, 64))
        unused = tuple(rf"(^|\.)layers\.{index}\." for index in extra)
        return replace(super().describe(), predictor=self.predictor(), unused_tensors=unused)

    def predictor(self) -> Predictor | None:
        """The first multi-token prediction layer. They are stored after the last layer."""
        name = f"{self.prefix()}layers.{self.layer_count()}"
        if not self._stores(f"{name}.eh_proj"):
            return None
        return Predictor(
            embedding_norm=self.norm(f"{name}.enorm"),
            hidden_norm=self.norm(f"{name}.hnorm"),
            projection=Matrix.of({f"{name}.eh_proj": self.hidden_size}, 2 * self.hidden_size),
            layer=self.layer(name, self.layer_count() - 1),
            final_norm=self.norm(f"{name}.shared_head.norm"),
        )

    def attention(self, name: str, index: int) -> Attention:
        config, heads, bias = self.config, self.heads, bool(self.config.get("attention_bias"))
        rank, rotated = (self._dim(entry) for entry in ("kv_lora_rank", "qk_rope_head_dim"))
        plain, value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        first, size, query_up = f"{name}.q_proj", heads * (plain + rotated), None
        if config.get("q_lora_rank") is not None:
            query_rank = config.size("q_lora_rank")
            query_norm = Norm.rms(f"{name}.q_a_layernorm", query_rank, _LATENT_EPS)
            query_up = query_norm, Matrix.of({f"{name}.q_b_proj": size}, query_rank)
            first, size = f"{name}.q_a_proj", query_rank
        qkv = Matrix.of({first: size, f"{name}.kv_a_proj_with_mqa": rank + rotated}, self.hidden_size, bias)
        if qkv.bias and not query_up:  # q_proj never has one
            qkv = replace(qkv, bias=Vector((("", size), qkv.bias.parts[1])))
        up = Matrix.of({f"{name}.kv_b_proj": heads * (plain + value_dim)}, rank)
        return LatentAttention(
            qkv=qkv,
            query_up=query_up,
            latents=Latents(
                Norm.rms(f"{name}.kv_a_layernorm", rank, _LATENT_EPS),
                replace(up, absorbed=Absorbed(heads, plain), is_delicate=True),
                is_interleaved=bool(config.get("rope_interleave")),
            ),
            output=Matrix.of({f"{name}.o_proj": self.hidden_size}, heads * value_dim, bias),
            cache=CacheSpec(1, rank, rotated_dim=rotated),
            scale=(plain + rotated) ** -0.5 * self._mscale() ** 2,
            rotary=self.rotary(index),
        )

    def rotary(self, index: int) -> Rotary:
        rotary = rotary_of(self.config, dim := self._dim("qk_rope_head_dim"), self.max_model_len)
        if 2 * len(rotary.frequencies) != dim:
            checks.refuse("partial_rotary_factor in config.json", "1", 2 * len(rotary.frequencies) / dim)
        if beta := self.config.section("rope_scaling").get("llama_4_scaling_beta"):
            checks.refuse("llama_4_scaling_beta in config.json", "0 with latent attention", beta)
        return rotary

    def has_experts(self, index: int) -> bool:
        return index >= self.config.number("first_k_dense_replace", 0)

    def feed_forward(self, name: str, index: int) -> FeedForward:
        if not self.has_experts(index):
            return self.mlp(name)
        (count, top_k), router = routed_expert_counts(self.config), f"{name}.gate"
        experts = self.experts(f"{name}.experts", count, top_k)
        routed = SigmoidMixture(self.router(router, count), grouped_routing(self.config, router), experts)
        if not self.config.get("n_shared_experts"):
            return routed
        inner = self.config.size("n_shared_experts") * self.config.size("moe_intermediate_size")
        return WithSharedExpert(routed, self.mlp(f"{name}.shared_experts", inner))

    def _dim(self, entry: str) -> int:
        return checks.integer(f"{entry} in config.json", self.config.size(entry), 1, MAX_HEAD_DIM)

    def _mscale(self) -> float:
        """YaRN's factor for all the dimensions of a query and of a key. RoPE's amplitude reaches only some."""
        scaling = self.config.section("rope_scaling")
        weight, kind = scaling.number("mscale_all_dim", 0), scaling.get("rope_type") or scaling.get("type")
        return 1 + 0.1 * weight * math.log(max(scaling.number("factor"), 1)) if weight and kind != "default" else 1


class Glm4MoeLite(DeepseekV3):
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def has_experts(self, index: int) -> bool:
        if not (types := self.config.get("mlp_layer_types")):
            return super().has_experts(index)
        return bool(checks.one_of("mlp_layer_types in config.json", types[index], ("dense", "sparse")) == "sparse")
