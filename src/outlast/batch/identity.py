"""What makes a job the same job: everything that its answers depend on, by content and not by name or date."""

import codecs
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from outlast.batch.dataset import Dataset
from outlast.batch.options import BatchOptions
from outlast.engine.args import EngineArgs
from outlast.engine.settings import Settings

_TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "added_tokens.json",
    "special_tokens_map.json",
)
_CONTENTS = ("input", "model", "tokenizer", "chat_template")  # digests, which would tell a reader nothing


def identify(dataset: Dataset, options: BatchOptions, args: EngineArgs, settings: Settings) -> dict[str, Any]:
    """What is unset is left out, so that a later release with more options still knows the job."""
    folder, source, worker = settings.files.folder, settings.files.source, settings.worker
    weights = sorted({Path(tensor.path) for tensor in source.tensors.values()})
    tokenizer = settings.tokenizer.folder() if settings.tokenizer else folder
    configs = [folder / name for name in ("config.json", "generation_config.json", "preprocessor_config.json")]
    template = json.dumps(options.chat_template).encode()
    identity = {
        "input": _digest([dataset.path]),
        "model": _digest([*weights, *filter(Path.exists, configs)]),
        "tokenizer": _digest(sorted({path for pattern in _TOKENIZER_FILES for path in tokenizer.glob(pattern)})),
        "chat_template": options.chat_template and xxhash.xxh3_128_hexdigest(template),
        "input_format": dataset.format,
        "encoding": codecs.lookup(options.encoding).name.removesuffix("-sig"),
        "prompt_column": options.prompt_column,
        "raw_prompts": options.raw_prompts or None,
        "system_prompt": options.system_prompt,
        "row_sampling": None if options.row_sampling else False,
        "seed": args.seed,
        "hf_overrides": args.hf_overrides,
        "rope_scaling": args.rope_scaling,
        "rope_theta": args.rope_theta,
        "mm_processor_kwargs": args.mm_processor_kwargs,
        "backend": worker.backend,
        "dtype": None if worker.backend == "native" else worker.dtype,
        "quantization": worker.quantization,
        "max_model_len": worker.max_model_len,
        **settings.sampling_defaults,
        **options.sampling(),
    }
    stored: dict[str, Any] = json.loads(json.dumps(identity, default=str))
    return {name: value for name, value in stored.items() if value is not None}


def differences(old: dict[str, Any], new: dict[str, Any], *, retrying: bool) -> list[str]:
    """A retry may have a longer context, since that is the remedy for a row that was too long."""
    names = [name for name in old | new if old.get(name) != new.get(name)]
    if retrying and names == ["max_model_len"] and new["max_model_len"] > old["max_model_len"]:
        return []
    return [
        f"the {name.replace('_', ' ')} has changed"
        if name in _CONTENTS
        else f"--{name.replace('_', '-')} was {old.get(name, 'unset')} and is now {new.get(name, 'unset')}"
        for name in names
    ]


def _digest(paths: Iterable[Path]) -> str:
    digest: Any = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return str(digest.hexdigest())
