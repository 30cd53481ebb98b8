"""gpt-oss: attention sinks, and experts with biases and a clamp."""

from dataclasses import replace

from outlast.backends.protocol import ClampedGate, Experts
from outlast.backends.weights import Matrix, Vector
from outlast.common import checks
from outlast.models.decoder import Decoder
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, FeedForward, Mixture
from outlast.models.loading.quantized import format_name


class GptOss(Family):
    defaults = {
        "head_dim": 64,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }

    def describe(self) -> Decoder:
        checks.one_of("gpt-oss's quant_method", format_name(self.source.config), (None, "mxfp4", "gguf"))
        return replace(super().describe(), overflows_float16=True)

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), sinks=Vector.of(f"{name}.sinks", self.heads))

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def feed_forward(self, name: str, index: int) -> FeedForward:
        (count, top_k), inner, hidden = self.expert_counts(), self.config.size("intermediate_size"), self.hidden_size

        def stack(tensor: str, outputs: int, inputs: int) -> tuple[Matrix, ...]:
            return tuple(
                Matrix(((f"{tensor}[{at}]", outputs),), inputs, Vector.of(f"{tensor}_bias[{at}]", outputs), True)
                for at in range(count)
            )

        limit = checks.number("swiglu_limit in config.json", self.config["swiglu_limit"], 0, low_allowed=False)
        experts = Experts(
            stack(f"{name}.experts.gate_up_proj", 2 * inner, hidden),
            ClampedGate(self.config.number("swiglu_alpha"), limit),
            stack(f"{name}.experts.down_proj", hidden, inner),
            top_k,
        )
        return Mixture(self.router(f"{name}.router", count, bias=True), experts)
