"""IBM's Granite: Llama with four multipliers. Granite 4 adds Mamba-2 layers and experts."""

from dataclasses import replace

from outlast.backends.batch import StateSpec
from outlast.backends.protocol import Experts, Rotary
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, FeedForward, Mixture, Mlp
from outlast.models.layers.mixtures import WithSharedExpert
from outlast.models.layers.recurrent import Mamba2, mamba2_of

_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


class Granite(Family):
    """Only norms read the residual stream. So it is kept divided by residual_multiplier, and no update is scaled."""

    defaults = {"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}

    def describe(self) -> Decoder:
        decoder, number = super().describe(), self.config.number
        final_weight = replace(decoder.final_norm.weight, times=1 / number("logits_scaling"))
        return replace(
            decoder,
            embedding_scale=number("embedding_multiplier") / number("residual_multiplier"),
            final_norm=replace(decoder.final_norm, weight=final_weight),
            overflows_float16=number("residual_multiplier") < 1,
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        norm = super().norm(name, size)
        return replace(norm, eps=norm.eps / self.config.number("residual_multiplier") ** 2)

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), scale=self.config.number("attention_multiplier"))


class GraniteMoeHybrid(Granite):
    defaults = {
        "num_local_experts": 8,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    }

    def layer(self, name: str, index: int) -> Layer:
        layer, types = (
            super().layer(name, index),
            self.config.get("layer_types") or self.config.get("layers_block_type"),
        )
        kind = checks.one_of("layer_types in config.json", types[index] if types else "mamba", _MAMBA + _ATTENTION)
        return replace(layer, attention=self.mamba(f"{name}.mamba")) if kind in _MAMBA else layer

    def rotary(self, index: int) -> Rotary | None:
        kind = checks.one_of(
            "position_embedding_type in config.json", self.config.get("position_embedding_type"), ("rope", "nope", None)
        )
        return super().rotary(index) if kind == "rope" else None

    def mamba(self, name: str) -> Mamba2:
        config, size = self.config, self.config.size
        checks.one_of("hidden_act in config.json", self.activation(), ("silu",))
        head_dim, rest = divmod(size("mamba_expand") * self.hidden_size, heads := size("mamba_n_heads"))
        if rest:
            checks.refuse("mamba_n_heads in config.json", "a divisor of mamba_expand * hidden_size", heads)
        checks.one_of("mamba_d_head in config.json", config.get("mamba_d_head", "auto"), ("auto", head_dim))
        return mamba2_of(
            name,
            self.hidden_size,
            StateSpec(size("mamba_n_groups"), heads, size("mamba_d_state"), head_dim, size("mamba_d_conv")),
            eps=config.number("rms_norm_eps"),
            step_limits=config.get("time_step_limit"),
            bias=bool(config.get("mamba_proj_bias")),
            convolution_bias=bool(config.get("mamba_conv_bias")),
        )

    def feed_forward(self, name: str, index: int) -> FeedForward:
        layer, hidden, inner = name.removesuffix(".mlp"), self.hidden_size, self.config.size("shared_intermediate_size")
        up = Matrix.of({f"{layer}.shared_mlp.input_linear": 2 * inner}, hidden)
        shared = Mlp(up, self.activation(), Matrix.of({f"{layer}.shared_mlp.output_linear": hidden}, inner))
        if not self.config.get("num_local_experts"):
            return shared
        return WithSharedExpert(self._mixture(f"{layer}.block_sparse_moe"), shared)

    def expert_size(self) -> int:
        return self.config.size("intermediate_size")

    def _mixture(self, name: str) -> Mixture:
        (count, top_k), hidden, inner = self.expert_counts(), self.hidden_size, self.expert_size()
        router = self.router(f"{name}.router" + ".layer" * (f"{name}.router.weight" not in self.source.tensors), count)
        if self._stores(f"{name}.experts"):  # as transformers 5 names them
            return Mixture(router, self.experts(f"{name}.experts", count, top_k))
        up = tuple(Matrix(((f"{name}.input_linear.weight[{at}]", 2 * inner),), hidden) for at in range(count))
        down = tuple(Matrix(((f"{name}.output_linear.weight[{at}]", hidden),), inner) for at in range(count))
        return Mixture(router, Experts(up, self.activation(), down, top_k))
