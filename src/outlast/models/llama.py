"""Llama, and the models that share its architecture, such as SmolLM and Yi."""

import functools
from typing import Any

from outlast.backends.batch import CacheSpec
from outlast.backends.weights import Matrix, Vector
from outlast.common.errors import InvalidInputError
from outlast.common.messages import ModelSource
from outlast.models.config import config_size
from outlast.models.decoder import Attention, Decoder, GatedMlp, Layer, Norm
from outlast.models.rotary import rotary_frequencies

_DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}


def describe(source: ModelSource) -> Decoder:
    config = _DEFAULTS | source.config
    if config["hidden_act"] != "silu":
        raise InvalidInputError(f"The model's hidden_act is {config['hidden_act']!r}; Llama runs with silu.", "model")
    size = functools.partial(config_size, config)
    hidden, inner, vocab = size("hidden_size"), size("intermediate_size"), size("vocab_size")
    heads = size("num_attention_heads")
    head_dim, kv_heads = size("head_dim", hidden // heads), size("num_key_value_heads", heads)
    if heads % kv_heads or head_dim % 2:
        raise InvalidInputError(
            "config.json needs an even head_dim, and heads that divide among the KV heads.", "model"
        )
    q_size, kv_size = heads * head_dim, kv_heads * head_dim

    def norm(name: str) -> Norm:
        return Norm(Vector.of(f"{name}.weight", hidden), config["rms_norm_eps"])

    def attention(name: str, bias: bool) -> Attention:
        qkv = {f"{name}.q_proj": q_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        return Attention(
            qkv=Matrix.of(qkv, hidden, bias),
            output=Matrix.of({f"{name}.o_proj": hidden}, q_size, bias),
            cache=CacheSpec("full", kv_heads, head_dim),
            scale=head_dim**-0.5,
        )

    def mlp(name: str, bias: bool) -> GatedMlp:
        return GatedMlp(
            gate_up=Matrix.of({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias),
            down=Matrix.of({f"{name}.down_proj": hidden}, inner, bias),
        )

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            attention=attention(f"{name}.self_attn", config["attention_bias"]),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            mlp=mlp(f"{name}.mlp", config["mlp_bias"]),
        )

    embedding = Matrix.of({"model.embed_tokens": vocab}, hidden)
    # A head that is in the checkpoint is used, even if the config says that it is tied.
    tied = config["tie_word_embeddings"] and "lm_head.weight" not in source.tensor_files
    return Decoder(
        embedding=embedding,
        rotary_frequencies=rotary_frequencies(config, head_dim),
        layers=tuple(layer(f"model.layers.{index}") for index in range(size("num_hidden_layers"))),
        final_norm=norm("model.norm"),
        head=embedding if tied else Matrix.of({"lm_head": vocab}, hidden),
    )
