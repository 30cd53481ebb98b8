"""Resolves a Hub name or a folder, once, to local files and plain data."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource
from outlast.frontend.hub.repository import Repository, commit_of
from outlast.models.config import overridden, read_json
from outlast.models.loading.quantized import format_name
from outlast.models.loading.tensor_files import index_tensors, version_of
from outlast.models.registry import family_path

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # from before config.json had it


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    source: ModelSource
    generation_config: dict[str, Any]

    def eos_token_ids(self, tokenizers_own: int | None, vocab_size: int) -> frozenset[int]:
        configs = (self.generation_config, self.source.config, self.source.config.get("text_config") or {})
        named = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), None)
        ids = [tokenizers_own, *(named if isinstance(named, list) else [named])]
        return frozenset(token_id for token_id in ids if isinstance(token_id, int) and 0 <= token_id < vocab_size)


def resolve_model(
    repository: Repository, overrides: Mapping[str, Any], given_family: object = None, *, dummy: bool = False
) -> ModelFiles:
    """Fetches and indexes a model without importing transformers, so that the worker can load during that import."""
    folder = repository.folder()
    repository = replace(repository, revision=commit_of(folder) or repository.revision)
    config = _read_config(repository, folder, overrides)
    family = family_path(config, given_family)
    format_name(config)  # these two refuse a model before its gigabytes are downloaded
    paths = [] if dummy else map(os.fspath, _weight_files(repository, folder, config))
    versions = {path: version_of(path) for path in paths}
    source = ModelSource(config, index_tensors(versions), family, is_dummy=dummy, versions=versions)
    generation = folder / "generation_config.json"
    return ModelFiles(folder, source, read_json(generation) if generation.exists() else {})


def _read_config(repository: Repository, folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = "it is a LoRA adapter, so pass it beside its base model" if is_adapter else "name a transformers model"
        raise InvalidInputError(f"{repository.name} has no config.json: {hint}.", "model")
    config = overridden(read_json(folder / "config.json"), overrides)
    inner = config["text_config"].get("quantization_config") if isinstance(config.get("text_config"), dict) else None
    settings = config.get("quantization_config") or inner or config.get("compression_config") or {}
    if not isinstance(settings, dict):
        raise InvalidInputError("quantization_config in config.json must be an object.", "model")
    for name, method in _QUANTIZATION_FILES.items():
        if (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name) | settings
    return config | {"quantization_config": settings}


def _weight_files(repository: Repository, folder: Path, config: Mapping[str, Any]) -> list[Path]:
    choices, shards = [[_SINGLE_FILE]], []
    if (folder / _INDEX).exists() and not (folder / _SINGLE_FILE).exists():  # saving again leaves an old index behind
        files = read_json(folder / _INDEX).get("weight_map")
        if not (files and isinstance(files, dict)):
            raise InvalidInputError(f"{folder / _INDEX} has no weight_map: download it again.", "model")
        choices.insert(0, shards := sorted(set(map(str, files.values()))))
    if settings := config["quantization_config"]:  # AutoGPTQ's names
        default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        choices.append([f"{settings.get('model_file_base_name') or default}.safetensors"])

    def is_here(names: list[str]) -> bool:
        return all((folder / name).exists() for name in names)

    for names in sorted(choices, key=is_here, reverse=True):
        if not is_here(names):
            repository.folder(names)
        if is_here(names):
            return [folder / name for name in names]
    if shards:
        missing = next(name for name in shards if not (folder / name).exists())
        raise InvalidInputError(
            f"{repository.name} lacks {missing}, which its index lists: download it again.", "model"
        )
    raise InvalidInputError(
        f"{repository.name} has no {_SINGLE_FILE}, and Outlast reads neither GGUF nor pickles (.bin, .pt), which can "
        "run code: load it with transformers and call save_pretrained to convert it.",
        "model",
    )
