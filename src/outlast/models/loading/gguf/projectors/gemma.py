"""Gemma 4, with a vision encoder or without one."""

import math

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.mmproj import GATED_MLP, Projector, Vision, read_encoder
from outlast.models.loading.gguf.tensors import SUFFIXES, Tensors

_GEMMA_NORMS = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA_LINEARS = GATED_MLP | {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {"attn_out": "self_attn.o_proj"}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def _gemma4(metadata: Metadata, tensors: Tensors) -> Vision:
    encoder = read_encoder(metadata, tensors)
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
    return Vision({"vision_config": encoder}, {"do_normalize": False})


def _gemma4_unified(metadata: Metadata, tensors: Tensors) -> Vision:
    metadata.choice("vision.block_count", 0)
    metadata.ignore("vision.image_size", "vision.attention.head_count")  # which only layers would need
    width, patch = metadata.size("vision.embedding_length"), metadata.size("vision.patch_size")
    pool, name = metadata.size("vision.projector.scale_factor", 3), "vision_embedder."
    modules = {"patch_embd": "patch_dense", "patch_norm.1": "patch_ln1", "patch_norm.2": "patch_ln2"}
    tensors.rename(modules | {"patch_norm.3": "pos_norm"}, "v.", name)
    tensors.rename({"mm.input_projection": "embed_vision.embedding_projection"})
    channels_first = Swap(3, (pool * patch) ** 2)
    tensors.undo(f"{name}patch_dense.weight", columns=channels_first)
    for suffix in SUFFIXES:
        tensors.undo(f"{name}patch_ln1{suffix}", rows=channels_first)
    places = (tables := tensors.slices("v.position_embd.weight", 2))[0].shape[0]
    tensors.join(f"{name}pos_embedding", tables, (places, 2, *tables[0].shape[1:]), rows=Swap(2, places))
    embedder = {
        "patch_size": patch,
        "pooling_kernel_size": pool,
        "mm_embed_dim": width,
        "mm_posemb_size": places,
        "rms_norm_eps": metadata.number("vision.attention.layer_norm_epsilon"),
    }
    return Vision({"vision_config": embedder}, {"do_normalize": False})


_IMAGE = {"image_token_id": "<|image|>"}
PROJECTORS = {
    "gemma4uv": Projector({"gemma4": "gemma4_unified"}, _IMAGE, "mm.input_projection.weight", _gemma4_unified),
    "gemma4v": Projector({"gemma4": "gemma4"}, _IMAGE, "mm.input_projection.weight", _gemma4),
}
