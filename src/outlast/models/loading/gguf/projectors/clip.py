"""CLIP and SigLIP, in LLaVA 1.5, Idefics3 and Gemma 3."""

from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.mmproj import Projector, Vision, read_encoder
from outlast.models.loading.gguf.tensors import Tensors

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


def _name_clip(tensors: Tensors, layers: int, prefix: str = "vision_model.") -> None:
    tensors.rename(_CLIP, "v.", prefix)
    for index in range(layers):
        tensors.rename(_CLIP_LAYER, f"v.blk.{index}.", f"{prefix}encoder.layers.{index}.")


def _idefics3(metadata: Metadata, tensors: Tensors) -> Vision:
    encoder = read_encoder(metadata, tensors)
    _name_clip(tensors, encoder["num_hidden_layers"])
    tensors.rename({"mm.model.fc": "connector.modality_projection.proj"})
    processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": metadata.size("vision.preproc_image_size", 4 * encoder["image_size"])},
        "max_image_size": {"longest_edge": encoder["image_size"]},
    }
    return Vision({"vision_config": encoder, "scale_factor": metadata.size("vision.projector.scale_factor")}, processor)


def _llava(metadata: Metadata, tensors: Tensors) -> Vision:
    """The file has only the layers up to the one whose features are used."""
    encoder = read_encoder(metadata, tensors)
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


def _gemma3(metadata: Metadata, tensors: Tensors) -> Vision:
    encoder, norm = read_encoder(metadata, tensors), "multi_modal_projector.mm_soft_emb_norm.weight"
    _name_clip(tensors, encoder["num_hidden_layers"], "vision_tower.")
    tensors.move("mm.soft_emb_norm.weight", norm)
    tensors.undo(norm, added=1.0)
    tensors.transpose("mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight")
    side = encoder["image_size"] // encoder["patch_size"] // metadata.size("vision.projector.scale_factor", 4)
    return Vision({"vision_config": encoder, "mm_tokens_per_image": side**2}, {})


_IMAGE = {"image_token_id": "<image>"}
PROJECTORS = {
    "gemma3": Projector(
        {"gemma3": "gemma3"},
        {"boi_token_id": "<start_of_image>"},
        "mm.input_projection.weight",
        _gemma3,
        output_axis=-1,
    ),
    "idefics3": Projector({"llama": "idefics3"}, _IMAGE, "mm.model.fc.weight", _idefics3),
    "mlp": Projector({"llama": "llava"}, _IMAGE, "mm.2.weight", _llava),
}
