"""Phi-3, Phi-3.5 and Phi-4, whose checkpoints have fused QKV and gate-up projections."""

from dataclasses import replace

from outlast.backends.weights import Matrix
from outlast.models.family import Family
from outlast.models.layers.blocks import Mlp


class Phi3(Family):
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}

    def qkv(self, name: str, bias: bool) -> Matrix:
        return Matrix.of({f"{name}.qkv_proj": super().qkv(name, bias).outputs}, self.hidden_size)

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        mlp = super().mlp(name, inner)
        return replace(mlp, up=Matrix.of({f"{name}.gate_up_proj": mlp.up.outputs}, self.hidden_size))

    def slides(self, index: int) -> bool:
        return True
