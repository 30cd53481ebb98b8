"""The encoders: BERT, with RoBERTa, XLM-R and DistilBERT under its name, nomic-bert and ModernBERT."""

import math

from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries
from outlast.models.loading.gguf.text_tensors import unfuse_qkv

_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_BERT = _EMBEDDINGS | {"cls": "pooler.dense", "cls.output": "classifier"}
_BERT_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_NOMIC_LAYER = {
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
_MODERN = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}
_MODERN_LAYER = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}


def _encoder(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("attention.causal", False)
    metadata.choice("attention.head_count_kv", config["num_attention_heads"])
    metadata.choice("attention.value_length", config["head_dim"])
    misnamed_eps = metadata.number("attention.layer_norm_rms_epsilon", 0)  # the converter's name for ModernBERT's
    types = math.prod(tensors.shape("token_types.weight")) if "token_types.weight" in tensors else 0
    return {
        "intermediate_size": metadata.size("feed_forward_length"),
        "layer_norm_eps": metadata.number("attention.layer_norm_epsilon", misnamed_eps or None),
        "type_vocab_size": types // config["hidden_size"],
    }


def _bert(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    """RoBERTa's positions were shifted to start at 0. Of these models, only DistilBERT has no token types."""
    if ("cls.weight" in tensors) != ("cls.output.weight" in tensors):
        tensors.refuse("llama.cpp's converter has dropped a layer of its classifier, which only its safetensors have")
    entries = _encoder(metadata, tensors, config)
    activation = metadata.get("classifier.activation", "tanh" if entries["type_vocab_size"] else "relu")
    positions = tensors.shape("position_embd.weight")[0]
    return entries | {"max_position_embeddings": positions, "pooler_activation": activation}


def _nomic(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("rope.dimension_count", config["head_dim"])
    return _encoder(metadata, tensors, config) | {"rope_theta": metadata.number("rope.freq_base", 1000)}


def _modern(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = _encoder(metadata, tensors, config)
    metadata.choice("rope.scaling.type", "none")
    return entries | {
        "norm_eps": entries["layer_norm_eps"],
        "hidden_activation": metadata.get("hidden_activation", "gelu"),
        "local_attention": metadata.size("attention.sliding_window"),
        "global_attn_every_n_layers": metadata.size("attention.sliding_window_pattern", 3),
        "global_rope_theta": metadata.number("rope.freq_base", 160000),
        "local_rope_theta": metadata.number("rope.freq_base_swa", 10000),
        "classifier_pooling": "mean" if metadata.choice("classifier.pooling_type", 1, 2) == 1 else "cls",
        "classifier_activation": metadata.get("classifier.activation", "gelu"),
        "classifier_bias": "cls.bias" in tensors,
        "norm_bias": "output_norm.bias" in tensors,
        "attention_bias": tensors.any_ends_with("attn_output.bias"),
        "mlp_bias": tensors.any_ends_with("ffn_down.bias"),
    }


def _name_bert_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    unfuse_qkv(tensors, old)
    tensors.rename(_BERT_LAYER, old, new)


ARCHITECTURES = {
    "bert": Architecture("bert", _bert, _name_bert_layer, _BERT, "encoder.layer"),
    "modern-bert": Architecture(
        "modernbert", _modern, lambda _, tensors, old, new: tensors.rename(_MODERN_LAYER, old, new), _MODERN, "layers"
    ),
    "nomic-bert": Architecture(
        "nomic_bert",
        _nomic,
        lambda _, tensors, old, new: tensors.rename(_NOMIC_LAYER, old, new),
        _EMBEDDINGS | {"token_embd_norm": "emb_ln"},
        "encoder.layers",
    ),
}
