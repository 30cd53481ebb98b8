"""The engine's arguments. Each field is also a flag of the command line."""

import argparse
import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Self

from outlast.engine.options import add_flags, count, counts, ignored, length, option, refused, values_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass
class EngineArgs:
    """Checked when an engine is built, so fields may be assigned until then. None picks the default."""

    model: str = dataclasses.field(
        default=DEFAULT_MODEL, metadata={"flag": {"help": "A Hugging Face name or a folder."}}
    )
    served_model_name: str | list[str] | None = option(None, str, "The model's names in the API.", nargs="+")
    tokenizer: str | None = option(None, str, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, str, "A branch, tag or commit of the model.")
    tokenizer_revision: str | None = option(None, str, "The same for the tokenizer.")
    download_dir: str | None = option(None, str, "The download cache. Default: Hugging Face's own.")
    hf_token: bool | str | None = option(None, str, "For gated models. Default: HF_TOKEN, or the saved login.")
    load_format: str = option("auto", str, "auto or safetensors. dummy makes up random weights, for benchmarks.")
    trust_remote_code: bool = option(False, bool, "Let the tokenizer run code that came with the model.")
    model_family: str | type | None = option(None, str, "Your own architecture: package.module:Name or file.py:Name.")
    hf_overrides: dict[str, Any] | None = option(None, json.loads, "JSON that overrides entries of config.json.")
    rope_scaling: dict[str, Any] | None = option(None, json.loads, "Overrides that entry of config.json.")
    rope_theta: float | None = option(None, float, "Overrides that entry of config.json.")
    generation_config: str | None = option(
        "auto", str, "Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder."
    )
    override_generation_config: dict[str, Any] | None = option(None, json.loads, "JSON with sampling defaults.")

    device: Any = option("auto", str, "cuda or cpu. Default: a GPU if one can be used.")
    backend: str = option("auto", str, "native: the C++ kernels, and the default on a CPU. torch: PyTorch.")
    dtype: Any = option("auto", str, "The torch backend's: bfloat16, float16 or float32, which is a CPU's default.")
    quantization: str | None = option(
        None, str, "int8 or int4 quantizes floats at load. A quantized checkpoint's format is found from its config."
    )
    instruction_set: str | None = option(
        None, str, "avx512vnni, avx512, avxvnni, avx2, neon or portable. Default: the best here."
    )
    num_threads: int | None = option(None, int, "Default: the cores that this process may use.")
    gpu_memory_utilization: float = option(0.92, float, "The share of a GPU's memory to take, if that much is free.")
    enforce_eager: bool | None = option(False, bool, "Use no CUDA graphs.")

    max_model_len: int | None = option(None, length, "Tokens of prompt and answer. Default: the model's limit.")
    max_num_seqs: int | None = option(None, count, "Sequences that run together. Default: 128 to 256.")
    max_num_batched_tokens: int | None = option(None, count, "Tokens in a step. Default: 256 to 2048.")
    kv_cache_memory_bytes: int | None = option(
        None, count, "Default: the rest of a GPU, or 4G or one whole context, within half of the free memory."
    )
    enable_prefix_caching: bool | None = option(True, bool, "Reuse the KV cache of earlier requests.")
    speculation: bool = option(True, bool, "On a CPU, guess tokens from the text so far. Answers stay the same.")
    max_logprobs: int = option(20, int, "The most logprobs that a request may ask for at a position; -1 for any.")
    seed: int | None = option(0, int, "Seeds the seeds of requests that bring none.")
    stall_timeout: float | None = option(
        None, float, "Seconds without progress before the worker is replaced. Default: 60."
    )
    disable_log_stats: bool = option(False, bool, "Do not log the periodic line of statistics.")
    enable_log_requests: bool = option(False, bool, "Log each request, prompt included.")
    disable_log_requests: bool | None = option(None, bool, "The older opposite of --enable-log-requests.")

    reasoning_parser: str | None = option(None, str, "qwen3 or deepseek_r1: expect <think>. Default: ask the template.")
    enable_reasoning: bool = option(False, bool, argparse.SUPPRESS)

    enable_lora: bool = option(False, bool, "Let requests bring LoRA adapters.")
    max_loras: int | None = option(None, int, "Adapters that run in one batch, and stay in memory. Default: 8.")
    max_lora_rank: int | None = option(None, int, "Refuse adapters of a higher rank. Default: no limit.")

    limit_mm_per_prompt: Any = option(None, counts, 'The most images in a prompt, as {"image": 4}. Default: 999.')
    mm_processor_kwargs: dict[str, Any] | None = option(None, json.loads, "JSON with defaults for the image processor.")
    allowed_local_media_path: str | None = option(None, str, "The folder under which file: URLs may be read.")
    allowed_media_domains: list[str] | None = option(None, str, "The only hosts to fetch images from.", nargs="+")
    allow_private_media_urls: bool = option(False, bool, "Fetch images from private and loopback addresses too.")

    enable_prompt_adapter: bool = refused("prompt adapters", False, bool)
    enable_prompt_embeds: bool = refused("prompt embeddings", False, bool)
    skip_tokenizer_init: bool = refused("mode without a tokenizer", False, bool)
    logits_processors: Any = refused("custom logits processors", nargs="+")
    logprobs_mode: str = refused("logprobs other than raw_logprobs", "raw_logprobs")
    disable_sliding_window: bool = refused("way to change a model's attention", False, bool)
    task: str = option("auto", str, argparse.SUPPRESS)
    convert: str = option("auto", str, argparse.SUPPRESS)
    runner: str = option("auto", str, argparse.SUPPRESS)

    async_scheduling: bool | None = ignored(None, bool)
    block_size: int | None = ignored(16, int)
    code_revision: str | None = ignored()
    compilation_config: Any = ignored()
    config_format: str = ignored("auto")
    cpu_offload_gb: float = ignored(0, float)
    data_parallel_size: int = ignored(1, int)
    disable_async_output_proc: bool = ignored(False, bool)
    disable_cascade_attn: bool = ignored(False, bool)
    disable_custom_all_reduce: bool = ignored(False, bool)
    disable_mm_preprocessor_cache: bool = ignored(False, bool)
    distributed_executor_backend: Any = ignored()
    enable_chunked_prefill: bool | None = ignored(True, bool)
    enable_expert_parallel: bool = ignored(False, bool)
    enable_sleep_mode: bool = ignored(False, bool)
    engine_use_ray: bool = ignored(False, bool)
    guided_decoding_backend: str | None = ignored()
    image_feature_size: int | None = ignored(None, int)
    image_input_shape: str | None = ignored()
    image_input_type: str | None = ignored()
    image_token_id: int | None = ignored(None, int)
    kv_cache_dtype: str = ignored("auto")
    lora_dtype: Any = ignored("auto")
    max_context_len_to_capture: int | None = ignored(None, int)
    max_cpu_loras: int | None = ignored(None, int)
    max_log_len: int | None = ignored(None, int)
    max_parallel_loading_workers: int | None = ignored(None, int)
    max_seq_len_to_capture: int | None = ignored(None, int)
    mm_processor_cache_gb: float | None = ignored(None, float)
    model_impl: str = ignored("auto")
    num_gpu_blocks_override: int | None = ignored(None, int)
    num_lookahead_slots: int = ignored(0, int)
    num_scheduler_steps: int = ignored(1, int)
    num_speculative_tokens: int | None = ignored(None, int)
    pipeline_parallel_size: int = ignored(1, int)
    preemption_mode: str | None = ignored()
    scheduler_delay_factor: float = ignored(0, float)
    scheduling_policy: str = ignored("priority")
    speculative_config: Any = ignored()
    speculative_model: str | None = ignored()
    structured_outputs_config: Any = ignored()
    swap_space: float | None = ignored(None, float)
    tensor_parallel_size: int = ignored(1, int)
    tokenizer_mode: str = ignored("auto")
    tokenizer_pool_size: int = ignored(0, int)
    tokenizer_pool_type: str | None = ignored()
    use_v2_block_manager: bool | None = ignored(None, bool)
    worker_use_ray: bool = ignored(False, bool)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_flags(cls, parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**values_of(cls, args))


@dataclass
class AsyncEngineArgs(EngineArgs):
    """The same arguments, under the name that `AsyncLLMEngine`'s users know."""
