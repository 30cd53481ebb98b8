"""Reads an mmproj file, which holds a model's vision encoder, as part of a transformers model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries

GATED_MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
# The converters write wrong values for these, so the tensors' shapes are used.
_UNRELIABLE = ("vision.feed_forward_length", "vision.projection_dim")


class Vision(NamedTuple):
    config: Entries  # the entries of the whole model's config, beside text_config
    image_processor_config: Entries


class Projector(NamedTuple):
    model_types: Mapping[str, str]  # by the text model's architecture
    tokens: Mapping[str, str]  # those that the vocabulary must have, by the config's name for each one's id
    last_matrix: str  # which has an output for each of the text model's hidden dimensions
    read: Callable[[Metadata, Tensors], Vision]
    output_axis: int = 0  # of that matrix


def projector_type(metadata: Metadata, tensors: Tensors) -> str:
    """llama.cpp's name for the kind of vision encoder. LLaVA-NeXT shares LLaVA's name there, but not here."""
    kind = str(metadata.get("vision.projector_type", metadata.get("projector_type", "mlp")))
    is_next = "model.image_newline" in tensors or "vision.image_grid_pinpoints" in metadata
    return "LLaVA-NeXT" if kind == "mlp" and is_next else kind


def read_mmproj(projector: Projector, metadata: Metadata, tensors: Tensors) -> Vision:
    """`metadata` has the keys after "clip.". Every tensor gets its name."""
    tensors.drop(prefixes=("a.", "mm.a."))  # the audio encoder
    config, processor = projector.read(metadata, tensors)
    colours = {"image_mean": metadata.colours("vision.image_mean"), "image_std": metadata.colours("vision.image_std")}
    if not all(colours["image_std"]):
        metadata.refuse("vision.image_std", "no zeros")
    metadata.ignore(*_UNRELIABLE)
    metadata.refuse_unread({}, among="vision.")
    return Vision(config, colours | processor)


def read_encoder(metadata: Metadata, tensors: Tensors) -> Entries:
    """The vision_config of an encoder with transformer layers."""
    hidden, layers = metadata.size("vision.embedding_length"), metadata.size("vision.block_count", high=4096)
    if tensors.shape("v.blk.0.ffn_up.weight")[-1] != hidden:
        _swap_mlp_names(tensors)
    encoder = {
        "hidden_size": hidden,
        "intermediate_size": tensors.shape("v.blk.0.ffn_up.weight")[0],
        "num_hidden_layers": layers,
        "num_attention_heads": metadata.size("vision.attention.head_count"),
        "image_size": metadata.size("vision.image_size"),
        "patch_size": metadata.size("vision.patch_size"),
        "layer_norm_eps": metadata.number("vision.attention.layer_norm_epsilon"),
        "hidden_act": "quick_gelu",
    }
    for key, activation in (("use_gelu", "gelu_pytorch_tanh"), ("use_silu", "silu")):
        if metadata.choice(key, False, True):
            encoder["hidden_act"] = activation
    return encoder


def _swap_mlp_names(tensors: Tensors) -> None:
    """Older converters call the first matrix of an MLP ffn_down, and the second ffn_up."""
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors.stored = {
        ".".join(other.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.stored.items()
    }
