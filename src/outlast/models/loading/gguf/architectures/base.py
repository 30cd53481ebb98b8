"""What Outlast needs to know about one of llama.cpp's architectures."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_decoder, read_pooling
from outlast.models.loading.gguf.text_tensors import MODEL, POOLING, name_layer

ReadConfig: TypeAlias = Callable[[Metadata, Tensors, Entries], Entries]  # gets the sizes, and returns the other entries

_MAX_LAYERS = 4096
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
_INFORMATIVE = ("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length")


class Architecture(NamedTuple):
    """The defaults are those of a model like Qwen2, whose tensors the converter only renames."""

    model_type: str  # of the text model. `read_config` may choose another
    read_config: ReadConfig = read_decoder
    name_layer: Callable[[Entries, Tensors, str, str], None] = name_layer
    modules: Mapping[str, str] = MODEL  # those outside the layers
    layers_name: str = "model.layers"
    folds_norms: bool = False  # the file has 1 + weight, for a family whose norms add that 1

    def config(self, metadata: Metadata, tensors: Tensors) -> Entries:
        """Takes the RoPE factors out of `tensors`, and drops the layers for multi-token prediction."""
        blocks = metadata.size("block_count", high=_MAX_LAYERS)
        layers = blocks - metadata.size("nextn_predict_layers", 0, low=0, high=blocks - 1)
        tensors.drop(prefixes=tuple(f"blk.{index}." for index in range(layers, blocks)))
        hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
        head_dim = metadata.size("attention.key_length", hidden // heads)
        metadata.choice("embedding_length_out", hidden)
        config = {
            "model_type": self.model_type,
            "vocab_size": tensors.shape("token_embd.weight")[0],
            "hidden_size": hidden,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "head_dim": head_dim,
            "max_position_embeddings": metadata.size("context_length"),
            "tie_word_embeddings": "output.weight" not in tensors,
        }
        config |= self.read_config(metadata, tensors, config) | read_pooling(metadata, tensors)
        metadata.ignore(*_INFORMATIVE)
        metadata.refuse_unread(_NEUTRAL)
        return config

    def name_tensors(self, config: Entries, tensors: Tensors) -> None:
        tensors.drop(suffixes=(".input_scale", ".k_scale", ".v_scale"))  # for quantized activations and KV caches
        tensors.rename(self.modules)
        tensors.rename(POOLING)
        for index in range(config["num_hidden_layers"]):
            self.name_layer(config, tensors, f"blk.{index}.", f"{self.layers_name}.{index}.")
        for name in list(tensors.named) if self.folds_norms else ():
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                tensors.undo(name, added=1.0)
