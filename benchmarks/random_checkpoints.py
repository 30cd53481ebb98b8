"""Writes random checkpoints with the true shapes of published models. transformers supplies the tensors' names.

python -m benchmarks.random_checkpoints MODEL FOLDER [--layers N] [--tokenizer MODEL]
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma2Config,
    LlamaConfig,
    PretrainedConfig,
    PreTrainedTokenizerFast,
)

GROUP = 128
SHARD_BYTES = 2 << 30
CONFIGS = {
    "llama": lambda: LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rope_theta=500000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        dtype="bfloat16",
    ),
    "gemma": lambda: Gemma2Config(
        vocab_size=256000,
        hidden_size=3584,
        intermediate_size=14336,
        num_hidden_layers=42,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=256,
        max_position_embeddings=8192,
        sliding_window=4096,
        dtype="float16",
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": True},
    ),
    "qwen3": lambda: AutoConfig.for_model(  # 4B
        "qwen3",
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_key_value_heads=8,
        max_position_embeddings=40960,
        rope_theta=1e6,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ),
    "qwen3-moe": lambda: AutoConfig.for_model(  # 30B-A3B
        "qwen3_moe", num_hidden_layers=48, head_dim=128, norm_topk_prob=True, rope_theta=1e6, dtype="bfloat16"
    ),
    "qwen3.5": lambda: AutoConfig.for_model(  # 0.8B
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ),
    "gpt-oss": lambda: AutoConfig.for_model(  # 20b
        "gpt_oss",
        num_hidden_layers=24,
        num_local_experts=32,
        dtype="bfloat16",
        quantization_config={"quant_method": "mxfp4"},
    ),
    "glm-flash": lambda: AutoConfig.for_model(  # GLM-4.7-Flash, 30B-A3B. llama.cpp's converter needs these two entries
        "glm4_moe_lite", first_k_dense_replace=1, scoring_func="sigmoid", dtype="bfloat16"
    ),
    "lfm2": lambda: AutoConfig.for_model(  # 1.2B
        "lfm2", hidden_size=2048, num_hidden_layers=16, full_attn_idxs=[2, 5, 8, 10, 12, 14], dtype="bfloat16"
    ),
    "nemotron": lambda: AutoConfig.for_model(  # Nemotron 3 Nano, 30B-A3B
        "nemotron_h",
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        hidden_size=2688,
        intermediate_size=1856,
        num_key_value_heads=2,
        mamba_num_heads=64,
        n_routed_experts=128,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        routed_scaling_factor=2.5,
        max_position_embeddings=262144,
        dtype="bfloat16",
    ),
    "granite-hybrid": lambda: AutoConfig.for_model(  # Granite 4.0 H Tiny, 7B-A1B
        "granitemoehybrid",
        vocab_size=100352,
        hidden_size=1536,
        intermediate_size=512,
        num_hidden_layers=40,
        layer_types=["attention" if index % 10 == 5 else "mamba" for index in range(40)],
        num_attention_heads=12,
        num_key_value_heads=4,
        num_local_experts=64,
        num_experts_per_tok=6,
        mamba_n_heads=48,
        mamba_d_state=128,
        position_embedding_type="nope",
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        dtype="bfloat16",
    ),
}


def _filled(pool: torch.Tensor, *shape: int) -> torch.Tensor:
    """Fills a tensor by repeating a pool of random values, since generating billions would take minutes."""
    size = math.prod(shape)
    return pool.roll(int(torch.randint(len(pool), ()))).repeat(size // len(pool) + 1)[:size].view(shape)


def _tensors(config: PretrainedConfig) -> Iterator[tuple[str, torch.Tensor]]:
    floats = (0.02 * torch.randn(1_000_003)).to(config.dtype)
    words = torch.randint(-(2**31), 2**31, [1_000_003], dtype=torch.int32)
    method = getattr(config, "quantization_config", {}).get("quant_method")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    router_biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("_bias")]
    for name, parameter in (*model.named_parameters(), *router_biases):
        if parameter.ndim == 1:
            is_gain = "norm" in name and config.model_type not in (
                "gemma2",
                "qwen3_5_text",
            )  # which add 1 themselves
            yield name, _filled(floats, *parameter.shape) + is_gain
        elif has_experts and ".embed" in name:
            # Otherwise attention's mean would drown the token, and all tokens would choose the same experts.
            yield name, _filled(200 * floats, *parameter.shape)
        elif method == "mxfp4" and name.endswith("_proj"):
            experts, inputs, outputs = parameter.shape
            yield f"{name}_blocks", _filled(words, experts, outputs, inputs // 32, 4).view(torch.uint8)
            yield f"{name}_scales", torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
        elif method == "gptq" and "_proj" in name:
            module, (outputs, inputs) = name.removesuffix(".weight"), parameter.shape
            yield f"{module}.qweight", _filled(words, inputs // 8, outputs)
            yield f"{module}.qzeros", torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32)
            yield f"{module}.scales", _filled(floats, inputs // GROUP, outputs) / 4
            # Modules with the same input get the same act-order permutation, as in a real GPTQ checkpoint.
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(int(name.split(".")[2])))
            yield f"{module}.g_idx", (order // GROUP).int()
        else:
            yield name, _filled(floats, *parameter.shape)


def _with_published_names(config: PretrainedConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """transformers holds these families' experts under other names, which llama.cpp's converter does not know."""
    if config.model_type not in ("glm4_moe_lite", "granitemoehybrid", "nemotron_h"):
        yield from _tensors(config)
        return
    from transformers.core_model_loading import revert_weight_conversion  # new in transformers 5

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, tensor in _tensors(config):
        yield from ((new, part.clone()) for new, part in revert_weight_conversion(model, {name: tensor}).items())


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    """Saves a tokenizer in which each of the words w1, w2, ... is one token, and any other word reads as "a"."""
    vocabulary = {"▁a": 0} | {f"▁w{index}": index for index in range(1, vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="▁a"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}assistant"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)


def write(config: PretrainedConfig, folder: Path, tokenizer_name: str | None = None) -> None:
    torch.manual_seed(0)
    if tokenizer_name:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
        config.update({"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
        tokenizer.save_pretrained(folder)
    else:
        save_tokenizer(folder, config.vocab_size)
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / name)
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in _with_published_names(config):
        if sum(each.nbytes for each in shard.values()) > SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    text = config.to_json_string()
    if config.model_type == "granitemoehybrid":  # as it was published, and as llama.cpp's converter reads it
        text = text.replace('"full_attention"', '"attention"').replace('"linear_attention"', '"mamba"')
    (folder / "config.json").write_text(text)  # written last, so that it marks a complete checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="cuts the depth")
    parser.add_argument("--tokenizer", help="a real one, for llama.cpp's converter. It sets the vocabulary's size")
    options = parser.parse_args()
    config = CONFIGS[options.model]()
    if options.layers:
        config.num_hidden_layers = options.layers
        for entry in ("layer_types", "mlp_layer_types"):
            if types := getattr(config, entry, None):
                setattr(config, entry, types[: options.layers])
    write(config, options.folder, options.tokenizer)


if __name__ == "__main__":
    main()
