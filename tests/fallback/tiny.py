"""Any of transformers' model types at a tiny size, and its answers on this path, all in the test's own process."""

import mmap
import re
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PretrainedConfig

from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.fallback import tracing
from outlast.worker import startup
from tests.cuda.worker import answer
from tests.support.checkpoints import IS_OLD_TRANSFORMERS, reference_logprobs, save_random

needs_transformers_5 = pytest.mark.skipif(IS_OLD_TRANSFORMERS, reason="this path needs transformers 5")

VOCAB_SIZE, WINDOW = 131, 19
_LAYERS, _MOST_PARAMETERS = 4, 30_000_000
# A config's entry is changed only if it has one of these names.
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size shape_vocab_size",
    64: """hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size shape_embed_dim
        pronunciation_embed_dim ext_pw_out_channel nemo_conv_channels depthwise_separable_out_channel""",
    48: """intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff intermediate_size_mlp
        dense_intermediate_size prefix_dense_intermediate_size first_dense_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank""",
    16: "head_dim mamba_d_head kv_channels swa_head_dim qk_nope_head_dim",
    32: "global_head_dim",
    12: "v_head_dim swa_v_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim mamba_n_heads",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_attention_heads n_head
        n_heads num_heads decoder_attention_heads encoder_attention_heads""",
    2: """num_key_value_heads num_global_key_value_heads swa_num_key_value_heads kv_n_heads num_experts_per_tok moe_k
        moe_topk moe_top_k top_k_experts""",
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_blocks",
    WINDOW: "sliding_window sliding_window_size",
    256: "max_position_embeddings n_positions max_seq_len",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    "initializer_range": 0.1,
    "is_decoder": True,
    "is_encoder_decoder": False,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# Where the default config is incomplete, or would leave out what is special about the type.
_CHANGES = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 8,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "layer_types": 2 * ["sliding_attention", "mlp", "full_attention", "mlp"],
    },
    "emu3": {
        "vocabulary_map": {"<image>": 3, "<|extra_200|>": 4},
        "vq_config": {"base_channels": 32, "hidden_size": 128},
    },
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": 2 * ["sliding_attention", "full_attention"]},
    "gemma4_text": {"global_head_dim": 32},
    "lfm2": {"layer_types": 2 * ["conv", "full_attention"]},
}


def _shrunk(config):
    entries, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    kinds = entries.get("layer_types") or []
    last = next((at for at, kind in enumerate(kinds) if kind not in kinds[: _LAYERS - 1]), _LAYERS - 1)
    entries.pop("per_layer_config", None)
    for name, value in entries.items():
        if isinstance(part := vars(config).get(name), PretrainedConfig):
            entries[name] = _shrunk(part)
        elif isinstance(value, list) and len(value) == layers and layers >= _LAYERS:
            entries[name] = [_TINY.get(name, each) for each in (*value[: _LAYERS - 1], value[last])]
        elif name in _TINY and not isinstance(value, list):
            entries[name] = _TINY[name]
    if re.match(r"(qwen2.*_vl|paddleocr).*_text", config.model_type):  # M-RoPE's default sections need larger heads
        entries["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    if "kv_lora_rank" in entries:  # latent attention
        entries |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 24}
    return entries


def tiny_config(model_type, **changes):
    kind = CONFIG_MAPPING[model_type]
    return kind.from_dict(_shrunk(kind()) | _CHANGES.get(model_type, {}) | changes)


def save_tiny(folder, config, kind=AutoModelForCausalLM):
    """Returns transformers' own float32 model, as it loads the saved files."""
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise MemoryError("the config is still large")
    save_random(folder, lambda: kind.from_config(config), dtype=torch.float32)
    return reference_of(folder, kind)


def reference_of(folder, kind=AutoModelForCausalLM, **options):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(folder, dtype=torch.float32, **eager, **options).eval().requires_grad_(False)


def resolve(folder, **args):
    """A subprocess would spend seconds on imports."""
    usual = {"model_impl": "transformers", "num_threads": 1, "max_num_batched_tokens": 29, "max_num_seqs": 3}
    with mock.patch("outlast.frontend.hub.model_code.trace", tracing.trace):
        return settings.resolve(EngineArgs(folder, **usual | args), "native").worker


def build(config):
    return startup.build(config, ProgressPage(mmap.mmap(-1, 64)), -1, -1, lambda share: None)


def largest_error(parts, reference, lengths=(3 * WINDOW, 7, 40)):
    """Runs prompts together, in chunks and then in decode, and compares every logprob of every position."""
    random, size = np.random.default_rng(0), reference.config.get_text_config().vocab_size
    prompts, adds = [random.integers(3, size, length).tolist() for length in lengths], []
    for at, prompt in enumerate(prompts):
        scored = {"logprobs": size, "prompt_logprobs": size}
        adds.append(Add(at, prompt, SequenceParams(prompt_length=len(prompt), max_length=len(prompt) + 4, **scored)))
    updates, errors = answer(parts, adds), []
    for at, prompt in enumerate(prompts):
        own = [update for update in updates if update.sequence_id == at]
        token_ids = prompt + [token_id for update in own for token_id in update.token_ids]
        scores = [score for update in own for score in update.prompt_scores + update.scores]
        assert len(scores) == len(token_ids) - 1 == len(prompt) + 3
        expected = reference_logprobs(reference, token_ids[:-1], use_cache=False)
        expected = expected.gather(1, torch.tensor([each.top_ids for each in scores]))
        got = torch.tensor([each.top_logprobs for each in scores])
        errors.append(float((got.clamp(min=-1e4) - expected.clamp(min=-1e4)).abs().max()))  # some ban tokens
    return max(errors)
