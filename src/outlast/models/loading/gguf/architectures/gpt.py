"""GPT-2 and gpt-oss."""

from outlast.common.ipc.worker_config import Swap
from outlast.models.loading.gguf.architectures.base import Architecture
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries, read_decoder, read_experts, read_windows
from outlast.models.loading.gguf.text_tensors import LAYER, unfuse_qkv

_GPT2 = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"}
_GPT2_LAYER = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def _gpt2(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    metadata.choice("attention.head_count_kv", config["num_attention_heads"])
    metadata.choice("attention.value_length", config["head_dim"])
    metadata.ignore("feed_forward_length")  # the converter assumes the usual one
    return {
        "n_inner": tensors.shape("blk.0.ffn_up.weight")[0],
        "max_position_embeddings": tensors.shape("position_embd.weight")[0],
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
    }


def _gpt_oss(metadata: Metadata, tensors: Tensors, config: Entries) -> Entries:
    entries = read_decoder(metadata, tensors, config, has_mlp=False) | read_experts(metadata)
    metadata.choice("rope.freq_base_swa", metadata.get("rope.freq_base", 1e4))
    if entries["rope_scaling"] and "rope.scaling.yarn_truncate" not in metadata:  # early files lack the key
        entries["rope_scaling"]["truncate"] = False
    entries["intermediate_size"] = entries.pop("moe_intermediate_size")
    return entries | read_windows(metadata, config["num_hidden_layers"], 2)


def _name_gpt_oss_layer(config: Entries, tensors: Tensors, old: str, new: str) -> None:
    unfuse_qkv(tensors, old)
    tensors.rename(LAYER | {"ffn_gate_inp": "mlp.router"}, old, new)
    tensors.move(f"{old}attn_sinks.weight", f"{new}self_attn.sinks")
    # The rows of an expert's gate and up projections alternate.
    count, alternating = config["num_experts"], Swap(2, config["intermediate_size"])
    for suffix, ending in ((".weight", ""), (".bias", "_bias")):
        tensors.unstack(f"{old}ffn_down_exps{suffix}", f"{new}mlp.experts.down_proj{ending}[{{}}]", count)
        stacks = (tensors.slices(f"{old}ffn_{part}_exps{suffix}", count) for part in ("gate", "up"))
        for at, pieces in enumerate(zip(*stacks, strict=True)):
            tensors.join(f"{new}mlp.experts.gate_up_proj{ending}[{at}]", pieces, rows=alternating)


ARCHITECTURES = {
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _name_gpt_oss_layer),
    "gpt2": Architecture(
        "gpt2", _gpt2, lambda config, tensors, old, new: tensors.rename(_GPT2_LAYER, old, new), _GPT2, "h"
    ),
}
