"""The engine's arguments. Each field is also a flag of the command line."""

import argparse
import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def count(text: str) -> int:
    """4096, 4k (thousands) or 4K (times 1024); likewise m, g and t."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return int(text)
    base = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else count(text)


def option(default: Any, parse: Callable[[str], Any], description: str, **settings: Any) -> Any:
    """A dataclass field that `add_flags` turns into a flag."""
    parsing = {"action": argparse.BooleanOptionalAction} if parse is bool else {"type": parse}
    return dataclasses.field(default=default, kw_only=True, metadata={"help": description, **parsing, **settings})


def add_flags(options: Any, parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(options):
        spellings = dict.fromkeys([f"--{field.name.replace('_', '-')}", f"--{field.name}"])
        parser.add_argument(*spellings, default=field.default, **field.metadata)


def values_of(options: Any, parsed: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(parsed, field.name) for field in dataclasses.fields(options) if field.name in parsed}


@dataclass
class EngineArgs:
    """Checked when an engine is built, so fields may be assigned until then. None picks the default."""

    model: str = dataclasses.field(default=DEFAULT_MODEL, metadata={"help": "A Hugging Face name or a folder."})
    tokenizer: str | None = option(None, str, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, str, "A branch, tag or commit of the model.")
    download_dir: str | None = option(None, str, "The download cache. Default: Hugging Face's own.")
    trust_remote_code: bool = option(False, bool, "Let the tokenizer run code that came with the model.")
    hf_overrides: dict[str, Any] | None = option(None, json.loads, "JSON that overrides entries of config.json.")
    generation_config: str = option("auto", str, "auto: defaults from generation_config.json. vllm: none.")

    backend: str = option("native", str, "native: the C++ kernels. torch: plain PyTorch.")
    dtype: Any = option("auto", str, "The torch backend's type: float32 (auto), bfloat16 or float16.")
    quantization: str | None = option(None, str, "int8 quantizes the weights at load. Default: 16-bit precision.")
    instruction_set: str | None = option(None, str, "avx512vnni, avx512, avx2 or portable. Default: the best here.")
    num_threads: int | None = option(None, int, "Default: the cores that this process may use.")

    max_model_len: int | None = option(None, length, "Tokens of prompt and answer. Default: the model's limit.")
    max_num_seqs: int | None = option(None, count, "Sequences that run together. Default: 64 a core, 128 to 256.")
    max_num_batched_tokens: int | None = option(None, count, "Tokens in a step. Default: 128 a core, 256 to 2048.")
    kv_cache_memory_bytes: int | None = option(
        None, count, "Default: 4G or one whole context if that is more, within half of the free memory."
    )
    enable_prefix_caching: bool | None = option(True, bool, "Reuse the KV cache of earlier requests.")
    max_logprobs: int = option(20, int, "The most logprobs that a request may ask for at a position; -1 for any.")
    seed: int | None = option(0, int, "Seeds the seeds of requests that bring none.")
    stall_timeout: float | None = option(
        None, float, "Seconds without progress before the worker is replaced. Default: 60."
    )

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_flags(cls, parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**values_of(cls, args))


@dataclass
class AsyncEngineArgs(EngineArgs):
    pass
