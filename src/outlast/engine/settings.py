"""Checks the engine's arguments, and fills in the defaults that depend on the model and the machine."""

import os
from dataclasses import dataclass
from typing import Any

from outlast.common import checks, machine
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_once
from outlast.common.messages import WorkerConfig
from outlast.engine.args import EngineArgs
from outlast.inputs.model_files import ModelFiles, Repository, resolve_model

_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("auto", "float16", "bfloat16", "float32")}
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True, kw_only=True)
class Settings:
    files: ModelFiles
    worker: WorkerConfig
    journal_bytes: int
    stall_timeout_s: float
    max_logprobs: int
    sampling_defaults: dict[str, Any]


def repository(args: EngineArgs, name: object) -> Repository:
    if not isinstance(name, str | os.PathLike) or not name:
        checks.refuse("model", "a Hugging Face name or a folder", name)
    return Repository(os.fspath(name), args.revision, args.download_dir, args.trust_remote_code)


def resolve(args: EngineArgs) -> Settings:
    """What needs no model is checked before the download."""
    backend = checks.one_of("backend", args.backend, ("native", "torch"))
    quantization = checks.one_of("quantization", args.quantization, (None, "int8"))
    dtype = _DTYPES[checks.one_of("dtype", str(args.dtype or "auto").removeprefix("torch."), tuple(_DTYPES))]
    if backend == "torch":
        for name in ("quantization", "instruction_set"):
            if getattr(args, name):
                raise InvalidInputError(f"{name} works on the native backend only.", name)
    elif dtype != "auto":
        warn_once(f"dtype={dtype} is ignored: the native kernels have one 16-bit format. backend='torch' honours it.")
    threads = _positive("num_threads", args.num_threads, 4096) or machine.usable_cores()
    step_tokens = _positive("max_num_batched_tokens", args.max_num_batched_tokens, 1 << 20)
    sequences = _positive("max_num_seqs", args.max_num_seqs, 1 << 16)
    cache_bytes = _positive("kv_cache_memory_bytes", args.kv_cache_memory_bytes, 1 << 60)
    max_logprobs = checks.integer("max_logprobs", args.max_logprobs, -1)
    stall_timeout_s = _stall_timeout_s(args)
    use_defaults = checks.one_of("generation_config", args.generation_config, ("auto", "vllm")) == "auto"

    files = resolve_model(repository(args, args.model), args.hf_overrides or {})
    memory_bytes = machine.available_memory_bytes()
    journal_bytes = min(memory_bytes // 16, 256 << 20)
    tokenizer_bytes = 2048 * files.source.config["vocab_size"]  # still to be loaded, in this process
    worker = WorkerConfig(
        model=files.source,
        backend=backend,
        dtype=dtype,
        quantization=quantization,
        instruction_set=args.instruction_set,
        threads=threads,
        max_model_len=_max_model_len(args, files.source.config["max_position_embeddings"]),
        max_sequences=sequences or min(max(64 * threads, 128), 256),
        max_step_tokens=step_tokens or min(max(128 * threads, 256), 2048),
        memory_bytes=max(memory_bytes - journal_bytes - tokenizer_bytes, 0),
        cache_bytes=cache_bytes,
    )
    return Settings(
        files=files,
        worker=worker,
        journal_bytes=journal_bytes,
        stall_timeout_s=stall_timeout_s,
        max_logprobs=max_logprobs,
        sampling_defaults=_sampling_defaults(files.generation_config) if use_defaults else {},
    )


def _positive(name: str, value: object, most: int) -> int | None:
    return None if value is None else checks.integer(name, value, 1, most)


def _environment_number(name: str) -> float | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return checks.number(name, float(text), 0, low_allowed=False)
    except ValueError:
        checks.refuse(name, "a positive number", text)


def _stall_timeout_s(args: EngineArgs) -> float:
    if args.stall_timeout is not None:
        return checks.number("stall_timeout", args.stall_timeout, 0, low_allowed=False)
    return _environment_number("VLLM_ENGINE_ITERATION_TIMEOUT_S") or 60.0


def _max_model_len(args: EngineArgs, model_limit: int) -> int:
    if args.max_model_len in (None, -1):
        return model_limit
    wanted = checks.integer("max_model_len", args.max_model_len, 2, 1 << 26)
    if wanted > model_limit and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() not in ("1", "true"):
        raise InvalidInputError(
            f"max_model_len is {wanted} and the model was trained for {model_limit}. Lower it, or set "
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.",
            "max_model_len",
        )
    return wanted


def _sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    names = {name: name for name in _SAMPLING_DEFAULTS} | {"max_new_tokens": "max_tokens"}
    return {ours: generation_config[name] for name, ours in names.items() if generation_config.get(name) is not None}
