"""Mistral, Mixtral and Ministral 3."""

from dataclasses import replace

from outlast.backends.protocol import Rotary
from outlast.models.families.llama import Llama
from outlast.models.layers.blocks import FeedForward, Mixture, Mlp, mlp_of


class Mistral(Llama):
    defaults = {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def slides(self, index: int) -> bool:
        return True


class Mixtral(Mistral):
    """Published checkpoints have block_sparse_moe and w1 to w3, where transformers now has its usual names."""

    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "num_experts_per_tok": 2}

    def feed_forward(self, name: str, index: int) -> FeedForward:
        if self._stores(published := f"{name.removesuffix('mlp')}block_sparse_moe"):
            name = published
        count, top_k = self.expert_counts()
        return Mixture(self.router(f"{name}.gate", count), self.experts(f"{name}.experts", count, top_k))

    def expert_size(self) -> int:
        return self.config.size("intermediate_size")

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        if not self._stores(f"{name}.w1"):
            return super().mlp(name, inner)
        return mlp_of(
            name, "w1 w3 w2", (self.hidden_size, self.expert_size(), self.hidden_size), self.activation(), False
        )


class Ministral3(Mistral):
    """Queries grow with their position, in steps of the original context length."""

    defaults = {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
        "sliding_window": None,
        "rope_theta": 1e6,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def rotary(self, index: int) -> Rotary:
        scaling = self.config.section("rope_scaling")
        if not (growth := scaling.number("llama_4_scaling_beta", 0)):
            return self._rotary
        return replace(self._rotary, query_growth=growth, query_period=scaling.size("original_max_position_embeddings"))
