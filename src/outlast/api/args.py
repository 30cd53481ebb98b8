"""The engine's arguments. Each field is also a flag of the command line."""

import argparse
import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any, Self

from outlast.api import vllm_flags
from outlast.api.options import add_flags, count, length, nonblank, option, pairs, values_of, with_vllm_flags

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODEL_HELP = "A Hugging Face name, a folder, a GGUF file, owner/repo:TAG or a name in Ollama."


@dataclass
@with_vllm_flags(vllm_flags.IGNORED, vllm_flags.REFUSED, vllm_flags.REFUSED_ON_GPU)
class EngineArgs:
    """The engine's arguments. They are checked when an engine is built, and None picks the default."""

    model: str = dataclasses.field(default=DEFAULT_MODEL, metadata={"flag": {"help": MODEL_HELP}})
    served_model_name: str | list[str] | None = option(None, str, "The model's names in the API.", nargs="+")
    tokenizer: str | None = option(None, str, "Where the tokenizer is, if not with the model.")
    tokenizer_mode: str = option("auto", str, argparse.SUPPRESS)
    revision: str | None = option(None, str, "A branch, tag or commit of the model.")
    tokenizer_revision: str | None = option(None, str, "A branch, tag or commit of the tokenizer.")
    code_revision: str | None = option(None, str, "A branch, tag or commit of the code for --trust-remote-code.")
    download_dir: str | None = option(None, str, "The download cache. Default: Hugging Face's own.")
    hf_token: bool | str | None = option(None, str, "For gated models. Default: HF_TOKEN, or the saved login.")
    load_format: str = option("auto", str, "auto, safetensors or gguf. dummy makes up weights, for benchmarks.")
    trust_remote_code: bool = option(False, bool, "Run code that came with the model or its tokenizer.")
    model_family: str | type | None = option(None, str, "Your own architecture: package.module:Name or file.py:Name.")
    model_impl: str = option(
        "auto", str, "vllm: one of Outlast's families. transformers: its model code. Default: a family if there is one."
    )
    hf_overrides: dict[str, Any] | None = option(None, json.loads, "JSON that overrides entries of config.json.")
    rope_scaling: dict[str, Any] | None = option(None, json.loads, "Overrides that entry of config.json.")
    rope_theta: float | None = option(None, float, "Overrides that entry of config.json.")
    generation_config: str | None = option(
        "auto", str, "Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder."
    )
    override_generation_config: dict[str, Any] | None = option(None, json.loads, "JSON with sampling defaults.")
    runner: str = option("auto", str, "generate, or pooling for embeddings and scores. Default: what the model is for.")
    convert: str = option("auto", str, "embed or classify: what a pooling model does. Default: what it is for.")
    task: str | None = option("auto", str, argparse.SUPPRESS)  # the older form of those two
    pooler_config: Any = option(None, json.loads, "JSON with pooling_type, use_activation or dimensions.")
    override_pooler_config: Any = option(None, json.loads, argparse.SUPPRESS)  # its older name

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
    tensor_parallel_size: int | None = option(1, int, "The GPUs of this machine to split the model across.")
    n_cpu_moe: int | None = option(
        None, int, "Run the experts of this many layers on the CPU. Default: as many as the GPU has no room for."
    )
    cpu_offload_gb: float | None = option(0, float, "--n-cpu-moe, as the GiB of GPU memory to free.")

    max_model_len: int | None = option(None, length, "Tokens of prompt and answer. Default: the model's limit.")
    max_num_seqs: int | None = option(None, count, "Sequences that run together. Default: 128 to 256.")
    max_num_batched_tokens: int | None = option(None, count, "Tokens in a step. Default: 256 to 2048.")
    max_num_active_seqs: int | None = option(None, count, argparse.SUPPRESS)  # a second bound on max_num_seqs
    max_num_scheduled_tokens: int | None = option(None, count, argparse.SUPPRESS)  # and on max_num_batched_tokens
    scheduling_policy: str = option("priority", str, "priority, or fcfs, which treats all priorities alike.")
    kv_cache_memory_bytes: int | None = option(
        None, count, "Default: the rest of a GPU, or 4G or one whole context, within half of the free memory."
    )
    kv_cache_dtype: str = option("auto", str, "int8 halves the native backend's KV cache. fp8 means the same.")
    enable_prefix_caching: bool | None = option(True, bool, "Reuse the KV cache of earlier requests.")
    state_dir: str | os.PathLike[str] | None = option(
        None, nonblank, "A folder for the requests, prefix cache and packed weights that survive a restart."
    )
    disk_cache_bytes: int | None = option(
        None, count, "The most that the caches in --state-dir may take; 0 turns them off. Default: 64G."
    )
    speculation: bool | None = option(
        None, bool, "Speculative decoding. Default: on for the native backend, where answers stay the same."
    )
    draft_model: str | None = option(None, str, "A smaller model of the same series, which drafts tokens.")
    speculative_config: dict[str, Any] | None = option(
        None, json.loads, "JSON with a draft model, its revision and quantization, and num_speculative_tokens at most."
    )
    speculative_model: str | None = option(None, str, argparse.SUPPRESS)
    num_speculative_tokens: int | None = option(None, int, argparse.SUPPRESS)
    spec_model: str | None = option(None, str, argparse.SUPPRESS)
    spec_method: str | None = option(None, str, argparse.SUPPRESS)
    spec_tokens: int | None = option(None, int, argparse.SUPPRESS)
    max_logprobs: int = option(20, int, "The most logprobs that a request may ask for at a position; -1 for any.")
    seed: int | None = option(
        0, int, "The source of seeds for requests that have none. Default: 0, and in a chat a new one each time."
    )
    stall_timeout: float | None = option(
        None, float, "Seconds without progress before the worker is replaced. Default: 60."
    )
    disable_log_stats: bool = option(False, bool, "Do not log the periodic line of statistics.")
    enable_log_requests: bool = option(False, bool, "Log each request, prompt included.")
    max_log_len: int | None = option(None, int, "The characters or token ids of a prompt to log. Default: all.")
    log_level: str | None = option(None, str, "DEBUG, INFO, WARNING or ERROR. Default: VLLM_LOGGING_LEVEL, or INFO.")
    disable_log_requests: bool | None = option(None, bool, "The older opposite of --enable-log-requests.")

    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, json.loads, "JSON with variables for the chat template. A request's own override them."
    )
    chat_template_content_format: str = option("auto", str, "A message is a string, or in openai a list of parts.")
    structured_outputs_config: dict[str, Any] | None = option(
        None, json.loads, "JSON with disable_any_whitespace or disable_additional_properties, for every schema."
    )
    reasoning_parser: str | None = option(None, str, "qwen3 or another: expect reasoning. Default: ask the template.")
    enable_reasoning: bool = option(False, bool, argparse.SUPPRESS)

    enable_lora: bool = option(False, bool, "Let requests bring LoRA adapters.")
    max_loras: int | None = option(None, int, "Adapters that run in one batch, and stay in memory. Default: 8.")
    max_lora_rank: int | None = option(None, int, "Refuse adapters of a higher rank. Default: no limit.")

    language_model_only: bool = option(False, bool, "Take no images, and do not load the vision encoder.")
    limit_mm_per_prompt: Any = option(None, pairs, 'The most images in a prompt, as {"image": 4}. Default: 999.')
    mm_processor_kwargs: dict[str, Any] | None = option(None, pairs, "JSON with defaults for the image processor.")
    allowed_local_media_path: str | None = option(None, str, "The folder under which file: URLs may be read.")
    allowed_media_domains: list[str] | None = option(None, nonblank, "The only hosts to fetch images from.", nargs="+")
    allow_private_media_urls: bool = option(False, bool, "Fetch images from private and loopback addresses too.")
    media_io_kwargs: dict[str, Any] | None = option(None, json.loads, argparse.SUPPRESS)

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
