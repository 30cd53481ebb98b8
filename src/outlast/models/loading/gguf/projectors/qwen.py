"""The encoders of Qwen2-VL to Qwen3.5."""

from msgspec.structs import replace

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.mmproj import GATED_MLP, Projector, Vision, read_encoder
from outlast.models.loading.gguf.tensors import SUFFIXES, Tensors
from outlast.models.loading.gguf.text_config import Entries

_QWEN_LAYER = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln2": "norm2"}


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


def _qwen2vl(metadata: Metadata, tensors: Tensors) -> Vision:
    encoder = read_encoder(metadata, tensors)
    encoder |= {"embed_dim": encoder["hidden_size"], "mlp_ratio": encoder["intermediate_size"] / encoder["hidden_size"]}
    return _qwen2(metadata, tensors, encoder, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"})


def _qwen25vl(metadata: Metadata, tensors: Tensors) -> Vision:
    encoder = read_encoder(metadata, tensors)
    period = metadata.size("vision.n_wa_pattern")
    encoder["fullatt_block_indexes"] = list(range(period - 1, encoder["num_hidden_layers"], period))
    encoder["window_size"] = metadata.size("vision.window_size", 112)
    return _qwen2(metadata, tensors, encoder, GATED_MLP)


def _qwen3vl(metadata: Metadata, tensors: Tensors) -> Vision:
    encoder = read_encoder(metadata, tensors)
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


_IMAGE = {"image_token_id": "<|image_pad|>"}
_QWEN3 = {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
PROJECTORS = {
    "qwen2.5vl_merger": Projector({"qwen2vl": "qwen2_5_vl"}, _IMAGE, "mm.2.weight", _qwen25vl),
    "qwen2vl_merger": Projector({"qwen2vl": "qwen2_vl"}, _IMAGE, "mm.2.weight", _qwen2vl),
    "qwen3vl_merger": Projector(_QWEN3, _IMAGE, "mm.2.weight", _qwen3vl),
}
