"""Reads an mmproj file, which holds a model's vision encoder, as part of a transformers model."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import SUFFIXES, Tensors
from outlast.models.loading.gguf.text_config import Entries

_CLIP_LAYER = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_CLIP = {
    "patch_embd": "embeddings.patch_embedding",
    "position_embd": "embeddings.position_embedding",
    "pre_ln": "pre_layrnorm",
    "post_ln": "post_layernorm",
}
_QWEN_LAYER = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln2": "norm2"}
_GATED_MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_GEMMA_NORMS = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA_LINEARS = _GATED_MLP | {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {"attn_out": "self_attn.o_proj"}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
# The converters write wrong values for these, so the tensors' shapes are used.
_UNRELIABLE = ("vision.feed_forward_length", "vision.projection_dim")


class Vision(NamedTuple):
    config: Entries  # the entries of the whole model's config, beside text_config
    image_processor_config: Entries


class Projector(NamedTuple):
    model_types: dict[str, str]  # by the text model's architecture
    image_token: str
    last_matrix: str  # which has an output for each of the text model's hidden dimensions
    read: Callable[[Metadata, Tensors, Entries], Vision]


def projector_type(metadata: Metadata, tensors: Tensors) -> str:
    """llama.cpp's name for the kind of vision encoder. LLaVA-NeXT shares LLaVA's name there, but not here."""
    kind = str(metadata.get("vision.projector_type", metadata.get("projector_type", "mlp")))
    is_next = "model.image_newline" in tensors or "vision.image_grid_pinpoints" in metadata
    return "LLaVA-NeXT" if kind == "mlp" and is_next else kind


def read_mmproj(projector: Projector, metadata: Metadata, tensors: Tensors) -> Vision:
    """`metadata` has the keys after "clip.". Every tensor gets its name."""
    tensors.drop(prefixes=("a.", "mm.a."))  # the audio encoder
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
    config, processor = projector.read(metadata, tensors, encoder)
    colours = {"image_mean": metadata.colours("vision.image_mean"), "image_std": metadata.colours("vision.image_std")}
    if not all(colours["image_std"]):
        metadata.refuse("vision.image_std", "no zeros")
    metadata.ignore(*_UNRELIABLE)
    metadata.refuse_unread({}, among="vision.")
    return Vision(config, colours | processor)


def _swap_mlp_names(tensors: Tensors) -> None:
    """Older converters call the first matrix of an MLP ffn_down, and the second ffn_up."""
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors.stored = {
        ".".join(other.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.stored.items()
    }


def _name_clip(tensors: Tensors, layers: int) -> None:
    tensors.rename(_CLIP, "v.", "vision_model.")
    for index in range(layers):
        tensors.rename(_CLIP_LAYER, f"v.blk.{index}.", f"vision_model.encoder.layers.{index}.")


def _idefics3(metadata: Metadata, tensors: Tensors, encoder: Entries) -> Vision:
    _name_clip(tensors, encoder["num_hidden_layers"])
    tensors.rename({"mm.model.fc": "connector.modality_projection.proj"})
    processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": metadata.size("vision.preproc_image_size", 4 * encoder["image_size"])},
        "max_image_size": {"longest_edge": encoder["image_size"]},
    }
    return Vision({"vision_config": encoder, "scale_factor": metadata.size("vision.projector.scale_factor")}, processor)


def _llava(metadata: Metadata, tensors: Tensors, encoder: Entries) -> Vision:
    """The file has only the layers up to the one whose features are used."""
    metadata.choice("vision.feature_layer", [encoder["num_hidden_layers"]])
    metadata.choice("vision.mm_patch_merge_type", "flat")
    metadata.choice("vision.mm_projector_type", "mlp2x_gelu")
    _name_clip(tensors, encoder["num_hidden_layers"])
    tensors.move("v.class_embd", "vision_model.embeddings.class_embedding")
    tensors.rename({"mm.0": "linear_1", "mm.2": "linear_2"}, "", "multi_modal_projector.")
    if encoder["hidden_act"] == "gelu_pytorch_tanh":  # LLaVA's converter sets the flag only for the exact GELU
        encoder["hidden_act"] = "gelu"
    processor = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": encoder["image_size"]}}
    return Vision({"vision_config": encoder, "vision_feature_layer": -1}, processor)


def _qwen(metadata: Metadata, tensors: Tensors, encoder: Entries, mlp: dict[str, str], *pixels: int) -> Vision:
    """`pixels` has the published models' bounds on an image's size, for files that state none."""
    width, patch, layers = encoder["hidden_size"], encoder["patch_size"], encoder["num_hidden_layers"]
    frames = ["v.patch_embd.weight", "v.patch_embd.weight.1"]
    if any(tensors.shape(name) != (width, 3, patch, patch) for name in frames):
        tensors.refuse("its patch embedding does not match its metadata")
    pieces = [replace(tensors.stored.pop(name), shape=(3 * width, patch**2)) for name in frames]
    tensors.join("visual.patch_embed.proj.weight", pieces, (width, 3, 2, patch, patch), rows=Swap(2, 3 * width))
    tensors.move("v.patch_embd.bias", "visual.patch_embed.proj.bias")
    for old, new in ((f"v.blk.{index}.", f"visual.blocks.{index}.") for index in range(layers)):
        for suffix in SUFFIXES:
            parts = [f"{old}attn_{part}{suffix}" for part in "qkv"]
            if all(name in tensors for name in parts):
                tensors.join(f"{new}attn.qkv{suffix}", [tensors.stored.pop(name) for name in parts])
        tensors.rename(_QWEN_LAYER | mlp, old, new)
    merge = metadata.size("vision.spatial_merge_size", 2)
    encoder |= {"depth": layers, "num_heads": encoder["num_attention_heads"], "spatial_merge_size": merge}
    size = {
        "shortest_edge": metadata.size("vision.image_min_pixels", pixels[0]),
        "longest_edge": metadata.size("vision.image_max_pixels", pixels[1]),
    }
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "size": size}
    return Vision({"vision_config": encoder}, processor | {"patch_size": patch, "merge_size": merge})


def _qwen2(metadata: Metadata, tensors: Tensors, encoder: Entries, mlp: dict[str, str]) -> Vision:
    tensors.rename({"v.post_ln": "ln_q", "mm.0": "mlp.0", "mm.2": "mlp.2"}, "", "visual.merger.")
    return _qwen(metadata, tensors, encoder, mlp, 4 * 28**2, 16384 * 28**2)


def _qwen2vl(metadata: Metadata, tensors: Tensors, encoder: Entries) -> Vision:
    encoder |= {"embed_dim": encoder["hidden_size"], "mlp_ratio": encoder["intermediate_size"] / encoder["hidden_size"]}
    return _qwen2(metadata, tensors, encoder, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"})


def _qwen25vl(metadata: Metadata, tensors: Tensors, encoder: Entries) -> Vision:
    period = metadata.size("vision.n_wa_pattern")
    encoder["fullatt_block_indexes"] = list(range(period - 1, encoder["num_hidden_layers"], period))
    encoder["window_size"] = metadata.size("vision.window_size", 112)
    return _qwen2(metadata, tensors, encoder, _GATED_MLP)


def _qwen3vl(metadata: Metadata, tensors: Tensors, encoder: Entries) -> Vision:
    flags = metadata.sizes("vision.is_deepstack_layers", encoder["num_hidden_layers"], 0)
    encoder["deepstack_visual_indexes"] = [index for index, is_deep in enumerate(flags) if is_deep]
    encoder["num_position_embeddings"] = tensors.shape("v.position_embd.weight")[0]
    for place, index in enumerate(encoder["deepstack_visual_indexes"]):
        merger = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        tensors.rename(merger, f"v.deepstack.{index}.", f"visual.deepstack_merger_list.{place}.")
    tensors.rename({"v.post_ln": "norm", "mm.0": "linear_fc1", "mm.2": "linear_fc2"}, "", "visual.merger.")
    tensors.rename({"v.position_embd": "visual.pos_embed"})
    mlp = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    return _qwen(metadata, tensors, encoder, mlp, 64 * 32**2, 16384 * 32**2)


def _gemma4(metadata: Metadata, tensors: Tensors, encoder: Entries) -> Vision:
    head_dim, patch = tensors.shape("v.blk.0.attn_q_norm.weight")[0], encoder["patch_size"]
    encoder |= {
        "head_dim": head_dim,
        "num_key_value_heads": tensors.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "rms_norm_eps": encoder["layer_norm_eps"],
        "pooling_kernel_size": metadata.size("vision.projector.scale_factor", 3),
        "position_embedding_size": math.prod(tensors.shape("v.position_embd.weight")[1:-1]),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    embedder = "vision_tower.patch_embedder."
    tensors.move("v.patch_embd.weight", f"{embedder}input_proj.weight")
    tensors.undo(f"{embedder}input_proj.weight", columns=Swap(3, patch**2))  # the file has the channels first
    tensors.unstack("v.position_embd.weight", f"{embedder}position_embedding_table[{{}}]", 2)
    for name in ("std_bias", "std_scale"):
        tensors.move(f"v.{name}", f"vision_tower.{name}")
    tensors.rename({"mm.input_projection": "embed_vision.embedding_projection"})
    for index in range(encoder["num_hidden_layers"]):
        old, new = f"v.blk.{index}.", f"vision_tower.encoder.layers.{index}."
        tensors.rename(_GEMMA_NORMS, old, new)
        for stored, module in _GEMMA_LINEARS.items():
            tensors.move(f"{old}{stored}.weight", f"{new}{module}.linear.weight")
            for bound in _BOUNDS:
                tensors.move(f"{old}{stored}.{bound}", f"{new}{module}.{bound}")
    processor = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": patch, "do_normalize": False}
    return Vision({"vision_config": encoder}, processor)


_QWEN3 = {"qwen3vl": "qwen3_vl", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
PROJECTORS = {
    "gemma4v": Projector({"gemma4": "gemma4"}, "<|image|>", "mm.input_projection.weight", _gemma4),
    "idefics3": Projector({"llama": "idefics3"}, "<image>", "mm.model.fc.weight", _idefics3),
    "mlp": Projector({"llama": "llava"}, "<image>", "mm.2.weight", _llava),
    "qwen2.5vl_merger": Projector({"qwen2vl": "qwen2_5_vl"}, "<|image_pad|>", "mm.2.weight", _qwen25vl),
    "qwen2vl_merger": Projector({"qwen2vl": "qwen2_vl"}, "<|image_pad|>", "mm.2.weight", _qwen2vl),
    "qwen3vl_merger": Projector(_QWEN3, "<|image_pad|>", "mm.2.weight", _qwen3vl),
}
"""By llama.cpp's name for the projector type."""
