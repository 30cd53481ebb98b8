"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

from msgspec.structs import replace

from outlast.backends.batch import CacheSpec
from outlast.backends.weights import Matrix, Norm
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family, prefix_before
from outlast.models.layers.blocks import Attention, Mlp

_CONFIG_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


class Gpt2(Family):
    defaults = {
        "max_position_embeddings": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }

    def __init__(self, source: ModelSource) -> None:
        config = {_CONFIG_ALIASES.get(name, name): value for name, value in source.config.items()}
        super().__init__(replace(source, config=config))

    def describe(self) -> Decoder:
        prefix = prefix_before(self.source, "wpe.", "transformer.")
        embedding = self.embedding(f"{prefix}wte")
        return Decoder(
            embedding=embedding,
            position_embedding=Matrix.of({f"{prefix}wpe": self.context_length()}, self.hidden_size),
            layers=tuple(self.layer(f"{prefix}h.{index}", index) for index in range(self.layer_count())),
            final_norm=self.norm(f"{prefix}ln_f"),
            head=self.head(embedding),
            context_length=self.context_length(),
            unused_tensors=(r"\.attn\.(masked_)?bias$",),  # the causal mask
        )

    def layer(self, name: str, index: int) -> Layer:
        def matrix(module: str, outputs: int, inputs: int) -> Matrix:
            return Matrix.of({f"{name}.{module}": outputs}, inputs, bias=True, transposed=True)

        config, hidden = self.config, self.hidden_size
        inner, scale = config.size("n_inner", 4 * hidden), self.head_dim**-0.5 if config["scale_attn_weights"] else 1
        attention = Attention(
            qkv=matrix("attn.c_attn", 3 * hidden, hidden),
            output=matrix("attn.c_proj", hidden, hidden),
            cache=CacheSpec(self.heads, self.head_dim),
            scale=scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale,
            rotary=None,
        )
        activation = config.activation("activation_function")
        return Layer(
            attention_norm=self.norm(f"{name}.ln_1"),
            attention=attention,
            mlp_norm=self.norm(f"{name}.ln_2"),
            mlp=Mlp(matrix("mlp.c_fc", inner, hidden), activation, matrix("mlp.c_proj", hidden, inner)),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm.layer(name, size or self.hidden_size, self.config.number("layer_norm_epsilon"))
