"""A job's identity: everything that its answers depend on, with files identified by content hash."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from outlast.api.args import EngineArgs
from outlast.frontend.hub.model_files import ModelFiles
from outlast.frontend.settings import Settings
from outlast.jobs.dataset import Dataset
from outlast.jobs.options import BatchOptions
from outlast.models.config import read_json

_TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "added_tokens.json",
    "special_tokens_map.json",
)
_PROCESSOR_FILES = ("tekken.json", "processor_config.json", "additional_chat_templates/*")
# These are stored as digests, so error messages leave out their values.
_CONTENTS = ("input", "model", "tokenizer", "processor", "pooling", "chat_template", "code")

# Every other option that is set belongs to the job's identity, including any new option that is not listed here.
_NOT_BY_VALUE = {
    "recorded by content, or as it was resolved": """
        model tokenizer revision tokenizer_revision download_dir generation_config override_generation_config device
        backend dtype quantization max_model_len input_format encoding ignore_columns structured_outputs chat_template
        load_format served_model_name kv_cache_dtype""",
    "changes only speed and memory": """
        instruction_set num_threads gpu_memory_utilization enforce_eager max_num_seqs max_num_batched_tokens
        max_num_active_seqs max_num_scheduled_tokens scheduling_policy kv_cache_memory_bytes enable_prefix_caching
        stall_timeout enable_lora max_loras max_lora_rank speculation draft_model speculative_config speculative_model
        num_speculative_tokens spec_model spec_method spec_tokens state_dir disk_cache_bytes
        tensor_parallel_size n_cpu_moe cpu_offload_gb""",
    "decides only whether a row or the job fails": """
        hf_token max_logprobs limit_mm_per_prompt allowed_local_media_path allowed_media_domains
        allow_private_media_urls trust_request_chat_template trust_request_mm_kwargs enable_auto_tool_choice""",
    "steers this run": """
        retry_errors overwrite progress disable_log_stats enable_log_requests disable_log_requests max_log_len
        log_level""",
}
_SKIPPED = frozenset(" ".join(_NOT_BY_VALUE.values()).split())
_UNRECORDED_IN_FORMAT_1 = """
    reasoning_parser enable_reasoning structured_outputs_config served_model_name model_family trust_remote_code
    code_revision load_format processor max_new_tokens quoted_cells ignore_columns kv_cache_dtype"""


def identify(dataset: Dataset, options: BatchOptions, args: EngineArgs, settings: Settings) -> dict[str, Any]:
    """Computes a job's identity. Unset options are left out, so that a release with more options can still resume."""
    worker, model, tokenizer = settings.worker, _model_files(settings.files), settings.tokenizer_path()
    template = json.dumps(options.chat_template).encode()
    if tokenizer.is_file():  # GGUF, which holds the chat template too
        vocabulary, processor = [] if tokenizer in model else [tokenizer], []
    else:
        vocabulary = sorted({path for pattern in _TOKENIZER_FILES for path in tokenizer.glob(pattern)})
        processor = sorted(path for pattern in _PROCESSOR_FILES for path in tokenizer.glob(pattern))
    identity = {
        **_set_in(args),
        **_set_in(options),
        "input": _digest([dataset.path]),
        "model": _digest(model),
        "tokenizer": _digest(vocabulary),
        "processor": _digest(processor) if processor else None,
        "pooling": settings.pooling and _digest([*settings.pooling.pipeline.files, *tokenizer.glob("vocab.txt")]),
        "code": _code_digest(args, settings),
        "chat_template": options.chat_template and xxhash.xxh3_128_hexdigest(template),
        "input_format": dataset.format,
        "encoding": dataset.encoding,
        "ignore_columns": sorted(options.ignored()) or None,
        "seed": args.seed,
        "load_format": "dummy" if args.load_format == "dummy" else None,
        "served_model_name": args.served_model_name if dataset.holds_requests else None,
        "backend": worker.backend,
        "dtype": None if worker.backend == "native" else worker.dtype,
        "quantization": worker.quantization,
        "kv_cache_dtype": "int8" if worker.cache_bits == 8 else None,
        "max_model_len": worker.max_model_len,
        "max_new_tokens": settings.sampling_defaults.get("max_tokens"),  # which also caps a row's own
        **settings.sampling_defaults,
        **options.sampling(),
    }
    stored: dict[str, Any] = json.loads(json.dumps(identity, default=str))
    return {name: value for name, value in stored.items() if value is not None}


def differences(old: dict[str, Any], new: dict[str, Any], *, retrying: bool) -> list[str]:
    """Describes how two identities differ. A retry may raise max_model_len, to answer rows that were too long."""
    old = {"code": new.get("code")} | old  # earlier releases did not record it
    names = [name for name in old | new if old.get(name) != new.get(name)]
    if retrying and names == ["max_model_len"] and new["max_model_len"] > old["max_model_len"]:
        return []
    return [
        f"the {name.replace('_', ' ')} has changed"
        if name in _CONTENTS
        else f"--{name.replace('_', '-')} was {old.get(name, 'unset')} and is now {new.get(name, 'unset')}"
        for name in names
    ]


def unrecorded(new: dict[str, Any]) -> dict[str, Any]:
    """Returns the parts of an identity that state format 1 did not record."""
    return {name: value for name, value in new.items() if name in _UNRECORDED_IN_FORMAT_1.split()}


def _model_files(files: ModelFiles) -> list[Path]:
    if files.gguf_file:  # whatever else is in its folder has no part in it
        return list(map(Path, files.source.versions))
    configs = [files.folder / name for name in ("config.json", "generation_config.json", "preprocessor_config.json")]
    return [*sorted({Path(tensor.path) for tensor in files.source.tensors.values()}), *filter(Path.exists, configs)]


def _code_digest(args: EngineArgs, settings: Settings) -> str | None:
    """Covers the Python files that came with the model or its tokenizer, and the file of a user's family."""
    source, tokenizer = settings.worker.model, settings.tokenizer_path()
    paths = [Path(place)] if (place := source.family.rpartition(":")[0]).endswith(".py") else []
    tokenizer_config = tokenizer / "tokenizer_config.json"
    if args.trust_remote_code and tokenizer_config.is_file() and read_json(tokenizer_config).get("auto_map"):
        paths += sorted(tokenizer.glob("*.py"))
    contents = [*map(Path.read_bytes, paths), *(source.fallback.code.files.values() if source.fallback else ())]
    return xxhash.xxh3_128_hexdigest(b"\0".join(contents)) if contents else None


def _set_in(options: EngineArgs | BatchOptions) -> dict[str, Any]:
    return {
        field.name: value
        for field in dataclasses.fields(options)
        if field.name not in _SKIPPED
        and "accepted" not in field.metadata  # one of vLLM's, which is ignored or refused
        and (value := getattr(options, field.name)) != field.default
    }


def _digest(paths: Iterable[Path]) -> str:
    digest: Any = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return str(digest.hexdigest())
