"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from dataclasses import replace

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


class Qwen3Moe(Qwen3):
    defaults = {"head_dim": None, "max_window_layers": 0, "decoder_sparse_step": 1}

    def feed_forward(self, name: str, index: int) -> FeedForward:
        if index in (self.config.get("mlp_only_layers") or ()) or (index + 1) % self.config.size("decoder_sparse_step"):
            return self.mlp(name)
        count, top_k = self.expert_counts()
        experts = self.experts(f"{name}.experts", count, top_k)
        return Mixture(self.router(f"{name}.gate", count), experts, bool(self.config.get("norm_topk_prob")))
