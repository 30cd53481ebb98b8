"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from dataclasses import replace
from typing import ClassVar

from outlast.backends.weights import Matrix
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, FeedForward, Mixture


class _Qwen(Family):
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

    def slides(self, index: int) -> bool:
        return bool(index >= self.config["max_window_layers"])

    def window(self, index: int) -> int:
        return super().window(index) if self.config.get("use_sliding_window") else 0


class Qwen2(_Qwen):
    def qkv(self, name: str, bias: bool) -> Matrix:
        return super().qkv(name, bias=True)


class Qwen3(_Qwen):
    defaults = {"head_dim": 128}

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), head_norms=self.head_norms(name))


class QwenExperts(Family):
    """The MoE layers of every Qwen."""

    defaults = {"decoder_sparse_step": 1}
    has_shared_expert: ClassVar[bool] = True

    def feed_forward(self, name: str, index: int) -> FeedForward:
        if index in (self.config.get("mlp_only_layers") or ()) or (index + 1) % self.config.size("decoder_sparse_step"):
            return self.mlp(name)
        (count, top_k), renormalizes = self.expert_counts(), bool(self.config.get("norm_topk_prob"))
        mixture = Mixture(
            self.router(f"{name}.gate", count), self.experts(f"{name}.experts", count, top_k), renormalizes
        )
        if not self.has_shared_expert:
            return mixture
        shared = self.mlp(f"{name}.shared_expert", self.config.size("shared_expert_intermediate_size"))
        return replace(mixture, shared=(self.router(f"{name}.shared_expert_gate", 1), shared))


class Qwen2Moe(QwenExperts, _Qwen):
    defaults = {"qkv_bias": True}

    def qkv(self, name: str, bias: bool) -> Matrix:
        return super().qkv(name, bool(self.config["qkv_bias"]))

    def slides(self, index: int) -> bool:
        return index % 2 == 0 and not super().slides(index)


class Qwen3Moe(QwenExperts, Qwen3):
    defaults = {"head_dim": None, "max_window_layers": 0}
    has_shared_expert = False
