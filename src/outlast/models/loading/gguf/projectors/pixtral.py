"""Pixtral's encoder with a patch merger, as in Mistral 3."""

from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.mmproj import Projector, Vision, read_encoder
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_tensors import unpair

_LAYER = {
    "ln1": "attention_norm",
    **{f"attn_{part}": f"attention.{part}_proj" for part in "qkv"},
    "attn_out": "attention.o_proj",
    "ln2": "ffn_norm",
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
}
_PROJECTOR = {"input_norm": "norm", "patch_merger": "patch_merger.merging_layer", "1": "linear_1", "2": "linear_2"}


def _pixtral(metadata: Metadata, tensors: Tensors) -> Vision:
    if "mm.patch_merger.weight" not in tensors:
        tensors.refuse("it has no patch merger, like Pixtral 12B")
    encoder = read_encoder(metadata, tensors)
    if encoder["hidden_act"] == "gelu_pytorch_tanh":  # the converter sets the flag only for the exact GELU
        encoder["hidden_act"] = "gelu"
    config = {
        "vision_config": encoder,
        "spatial_merge_size": metadata.size("vision.spatial_merge_size"),
        "multimodal_projector_bias": "mm.1.bias" in tensors,
    }
    tensors.drop(prefixes=("v.token_embd.img_break",))  # a copy of the text model's
    tensors.rename({"patch_embd": "patch_conv", "pre_ln": "ln_pre"}, "v.", "vision_tower.")
    tensors.rename(_PROJECTOR, "mm.", "multi_modal_projector.")
    for index in range(encoder["num_hidden_layers"]):
        tensors.rename(_LAYER, f"v.blk.{index}.", layer := f"vision_tower.transformer.layers.{index}.")
        unpair(tensors, f"{layer}attention.", encoder["hidden_size"] // encoder["num_attention_heads"])
    return Vision(config, {"size": {"longest_edge": metadata.size("vision.preproc_image_size", encoder["image_size"])}})


_TOKENS = {"image_token_id": "[IMG]", "image_break_token_id": "[IMG_BREAK]"}
PROJECTORS = {"pixtral": Projector({"llama": "mistral3", "mistral3": "mistral3"}, _TOKENS, "mm.2.weight", _pixtral)}
