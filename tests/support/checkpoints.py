"""Small random models, written by transformers."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support import PROSE

BOS, EOS, IM_START, IM_END = range(4)
VOCAB_SIZE = 517
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)


def byte_level_tokenizer():
    """Adds a BOS, as its template does too. Half of its tokens are single bytes, so answers split characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_llama(folder, *, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    """No width is a multiple of a vector's, and no norm or bias is trivial."""
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 102,
        "intermediate_size": 203,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 2048,
        "initializer_range": 0.12,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**shape | overrides, bos_token_id=BOS, eos_token_id=EOS))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


def reference_model(name):
    return LlamaForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)


def reference_logprobs(model, token_ids):
    """Row i is the distribution of the token after token i."""
    return model(torch.tensor([token_ids])).logits[0].double().log_softmax(-1)
