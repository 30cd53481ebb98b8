"""NVIDIA's Nemotron-H and Nemotron 3, where each block is one of Mamba-2, attention, an MLP or experts."""

import re
from dataclasses import replace

from outlast.backends.batch import MAX_HEAD_DIM, StateSpec
from outlast.backends.protocol import Activation, Experts
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family, prefix_before
from outlast.models.layers.blocks import FeedForward, Mlp, mlp_of
from outlast.models.layers.mixtures import SigmoidMixture, WithSharedExpert, grouped_routing, routed_expert_counts
from outlast.models.layers.recurrent import Mamba2, mamba2_of

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_OTHER_NAMES = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


class NemotronH(Family):
    defaults = {
        "max_position_embeddings": 4096,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1,
    }

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        given = {new: self.config[old] for old, new in _OTHER_NAMES.items() if self.config.get(old) is not None}
        self.config = self.config.new_child(given)
        self.head_dim = checks.integer("head_dim in config.json", self.config.size("head_dim"), 1, MAX_HEAD_DIM)

    def describe(self) -> Decoder:
        checks.one_of("sliding_window in config.json", self.config.get("sliding_window"), (None,))
        prefix = prefix_before(self.source, "layers.0.norm.", "backbone.")
        embedding = self.embedding(f"{prefix}embeddings")
        return Decoder(
            embedding=embedding,
            layers=tuple(self._layer(prefix, pair) for pair in re.finditer("([M*])([-E]?)", self._pattern())),
            final_norm=self.norm(f"{prefix}norm_f"),
            head=self.head(embedding),
            context_length=self.config.size("max_position_embeddings"),
            unused_tensors=(r"^mtp\.",),  # multi-token prediction head
        )

    def _pattern(self) -> str:
        entry = next((name for name in ("layers_block_type", "layer_types") if self.config.get(name)), None)
        if entry:
            kinds = (checks.one_of(f"{entry} in config.json", kind, tuple(_LETTERS)) for kind in self.config[entry])
            pattern = "".join(_LETTERS[kind] for kind in kinds)
        else:
            pattern = self.config[entry := "hybrid_override_pattern"]
        if not re.fullmatch("([M*][-E]?){1,4096}", pattern):
            checks.refuse(
                f"{entry} in config.json", "Mamba or attention blocks, with at most one MLP after each", pattern
            )
        return pattern

    def _layer(self, prefix: str, pair: re.Match[str]) -> Layer:
        """A Mamba or attention block, and the MLP or experts after it, if any."""
        (mixer, mlp), index = pair.groups(), pair.start()
        first, second = f"{prefix}layers.{index}", f"{prefix}layers.{index + 1}"
        return Layer(
            attention_norm=self.norm(f"{first}.norm"),
            attention=self.mamba(f"{first}.mixer") if mixer == "M" else self.attention(f"{first}.mixer", index),
            mlp_norm=self.norm(f"{second}.norm") if mlp else None,
            mlp=(self.mixture if mlp == "E" else self.mlp)(f"{second}.mixer") if mlp else None,
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm.rms(name, size or self.hidden_size, self.config.number("layer_norm_epsilon"))

    def rotary(self, index: int) -> None:
        """The model has no positions, although its configs have a rope_theta."""

    def activation(self) -> Activation:
        return "relu2" if self.config["mlp_hidden_act"] == "relu2" else self.config.activation("mlp_hidden_act")

    def mamba(self, name: str) -> Mamba2:
        config, entries = (
            self.config,
            ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"),
        )
        checks.one_of("mamba_hidden_act in config.json", config["mamba_hidden_act"], ("silu", "swish"))
        return mamba2_of(
            name,
            self.hidden_size,
            StateSpec(*map(config.size, entries)),
            eps=config.number("layer_norm_epsilon"),
            step_limits=config.get("time_step_limit"),
            bias=bool(config.get("use_bias")),
            convolution_bias=bool(config.get("use_conv_bias")),
        )

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        sizes = self.hidden_size, inner or self.config.size("intermediate_size"), self.hidden_size
        return mlp_of(name, "up_proj down_proj", sizes, self.activation(), bool(self.config.get("mlp_bias")))

    def mixture(self, name: str) -> FeedForward:
        config, hidden, bias = self.config, self.hidden_size, bool(self.config.get("mlp_bias"))
        checks.one_of("n_shared_experts in config.json", config.get("n_shared_experts", 1), (1,))
        (count, top_k), router = routed_expert_counts(config), f"{name}.gate"
        experts = self.experts(f"{name}.experts", count, top_k)
        routed = SigmoidMixture(self.router(router, count), grouped_routing(config, router), experts)
        if config.get("moe_latent_size") is not None:
            width = config.size("moe_latent_size")
            down = Matrix.of({f"{name}.fc1_latent_proj": width}, hidden, bias)
            routed = replace(routed, latent=(down, Matrix.of({f"{name}.fc2_latent_proj": hidden}, width, bias)))
        shared = self.mlp(f"{name}.shared_experts", config.size("moe_shared_expert_intermediate_size"))
        return WithSharedExpert(routed, shared)

    def experts(self, name: str, count: int, top_k: int) -> Experts:
        inner, width = self.config.size("moe_intermediate_size"), self.config.size("moe_latent_size", self.hidden_size)

        def matrices(module: str, outputs: int, inputs: int) -> tuple[Matrix, ...]:
            is_stacked = f"{name}.{module}" in self.source.tensors
            names = (f"{name}.{module}[{at}]" if is_stacked else f"{name}.{at}.{module}.weight" for at in range(count))
            return tuple(Matrix(((each, outputs),), inputs) for each in names)

        return Experts(matrices("up_proj", inner, width), self.activation(), matrices("down_proj", width, inner), top_k)
