"""Small random models, written by transformers."""

import copy
import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import PROSE

IS_OLD_TRANSFORMERS = transformers.__version__.startswith("4.")
BOS, EOS, IM_START, IM_END = range(4)
VOCAB_SIZE = 517
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)


def byte_level_tokenizer(more_special_tokens=(), template=TEMPLATE):
    """Adds a BOS, as its template does too. Half of its tokens are single bytes, so answers split characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>", *more_special_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 102,
    "intermediate_size": 203,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 2048,
    "initializer_range": 0.12,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
# Of the native KV cache: 2 layers, 2 heads, keys and values, 16 tokens; a head is padded to 32 int16 and has a scale.
BLOCK_BYTES = 2 * 2 * 2 * 16 * (32 * 2 + 4)
_BUFFERS = {"layer_scalar": 1, "_min": -1.5, "_max": 1.5, "std_bias": 2, "std_scale": 1}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 21,
    "linear_value_head_dim": 37,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
}
GEMMA_4 = {
    "sliding_window": 37,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 13,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_hidden_layers": 4,
    "pad_token_id": 0,
}
GEMMA_4_UNIFIED = {name: value for name, value in GEMMA_4.items() if "per_layer_input" not in name}


def save_random(folder, build, *, dtype=torch.bfloat16, max_shard_size="1GB"):
    """Saves a random model in which no norm or bias is trivial."""
    torch.manual_seed(0)
    model = build()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith(("_bias", "_table", "pos_embedding", "projection_weight")):
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):
            parameter.data -= 4  # or a state would be forgotten within a token
        if name.endswith("k_norm.weight") and "gemma4" in model.config.model_type:
            parameter.data /= 4  # its attention has no other scale
        is_gemma = "gemma" in model.config.model_type
        if re.search(
            r"o_proj\.(linear\.)?weight" if is_gemma else r"\.(patch_embed|patch_conv|pos_embed|embeddings)\.", name
        ):
            parameter.data /= 16  # a norm follows, whose epsilon then matters
    for name, buffer in model.named_buffers():
        if usual := next((value for end, value in _BUFFERS.items() if name.endswith(end)), None):
            buffer[...] = usual * (0.5 + torch.rand_like(buffer))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return str(folder)


def save_model(folder, model_type="llama", *, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    """No width is a multiple of a vector's. An override of ... leaves that entry to the family."""
    entries = copy.deepcopy(SHAPE | overrides)  # transformers writes into the dicts that it is given
    config = AutoConfig.for_model(model_type, **{k: v for k, v in entries.items() if v is not ...})
    byte_level_tokenizer().save_pretrained(folder)
    return save_random(
        folder, lambda: AutoModelForCausalLM.from_config(config), dtype=dtype, max_shard_size=max_shard_size
    )


def edit_config(folder, **changes):
    """A change to ... removes the entry."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not ...}))


def edit_tensors(folder, changes):
    path = Path(folder, "model.safetensors")
    tensors = safetensors.torch.load(path.read_bytes()) | changes
    safetensors.torch.save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def reference_model(name, kind=AutoModelForCausalLM):
    """Only the eager attention applies soft caps, and only the eager experts take any width."""
    eager = {"attn_implementation": "eager"} | ({} if IS_OLD_TRANSFORMERS else {"experts_implementation": "eager"})
    return kind.from_pretrained(name, dtype=torch.float32, **eager).eval().requires_grad_(False)


def reference_logprobs(model, token_ids, **inputs):
    """Row i is the distribution of the token after token i."""
    return model(input_ids=torch.tensor([token_ids]), **inputs).logits[0].double().log_softmax(-1)
