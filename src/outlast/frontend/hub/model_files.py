"""Resolves a model's name, once, to local files and plain data."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.fallback import Fallback
from outlast.common.ipc.worker_config import ModelSource
from outlast.common.logs import logger
from outlast.frontend.hub.download import BeforeDownload
from outlast.frontend.hub.gguf_files import GgufFiles, GgufSearch
from outlast.frontend.hub.gguf_model import read_gguf
from outlast.frontend.hub.repository import Repository, commit_of
from outlast.frontend.tokenization.gguf_vocabulary import GgufVocabulary
from outlast.models.config import overridden, read_json
from outlast.models.loading.pickles import index_pickles, require_torch
from outlast.models.loading.quantized import format_name
from outlast.models.loading.tensor_files import index_tensors, version_of
from outlast.models.registry import family_path

_SAFETENSORS, _PICKLE, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
# Older checkpoints name their format only in these.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

FallBack: TypeAlias = Callable[[Repository, Path, Mapping[str, Any]], Fallback | None]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    source: ModelSource
    generation_config: dict[str, Any]
    gguf_file: Path | None = None  # the first, which has the tokenizer
    image_processor_config: dict[str, Any] | None = None  # if it is not in the folder

    @property
    def tokenizer_path(self) -> Path:
        return self.gguf_file or self.folder

    def eos_token_ids(self, tokenizers_own: int | None, vocab_size: int) -> frozenset[int]:
        configs = (self.generation_config, self.source.config, self.source.config.get("text_config") or {})
        named = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), None)
        ids = [tokenizers_own, *(named if isinstance(named, list) else [named])]
        return frozenset(token_id for token_id in ids if isinstance(token_id, int) and 0 <= token_id < vocab_size)


def resolve_model(
    repository: Repository,
    overrides: Mapping[str, Any],
    given_family: object = None,
    *,
    dummy: bool = False,
    prefers_gguf: bool = False,
    takes_images: bool = True,
    fall_back: FallBack | None = None,
    before_download: BeforeDownload | None = None,
) -> ModelFiles:
    """Fetches and indexes a model without importing transformers, so that the worker can load during that import.

    `fall_back` is given the folder and the config, and may choose transformers' code in place of a family.
    `before_download` is called if the weights have to be downloaded.
    """
    search = GgufSearch(
        repository, prefers_gguf, with_projector=takes_images, headers_only=dummy, before_download=before_download
    )
    if found := search.find():
        return _from_gguf(found, overrides, given_family, dummy=dummy)
    folder = repository.folder()
    repository = replace(repository, revision=commit_of(folder) or repository.revision)
    saved = _read_config(repository, folder)
    config = _with_quantization(folder, saved | dict(overrides))
    if not (fallback := fall_back(repository, folder, config) if fall_back else None):
        config = _with_quantization(folder, overridden(saved, overrides))
    family = "" if fallback else family_path(config, given_family)
    format_name(config)  # these three refuse a model before its gigabytes are downloaded
    paths = [] if dummy else _weight_files(repository, folder, config, before_download)
    versions = {os.fspath(path): version_of(os.fspath(path)) for path in paths}
    tensors = index_pickles(versions) if paths and paths[0].suffix == ".bin" else index_tensors(versions)
    source = ModelSource(config, tensors, family, is_dummy=dummy, versions=versions, fallback=fallback)
    generation = folder / "generation_config.json"
    return ModelFiles(folder, source, read_json(generation) if generation.exists() else {})


def _from_gguf(found: GgufFiles, overrides: Mapping[str, Any], given_family: object, *, dummy: bool) -> ModelFiles:
    """The source lists the files' tensors even for dummy weights, since their types decide the model's size."""
    before = {os.fspath(path): version_of(os.fspath(path)) for path in (*found.parts, *found.projectors)}
    headers, model = read_gguf(found, dummy=dummy)
    if model.notice:
        logger.warning("%s", model.notice)
    config, versions = overridden(model.config, overrides), {header.path: before[header.path] for header in headers}
    source = ModelSource(config, model.tensors, family_path(config, given_family), is_dummy=dummy, versions=versions)
    end_ids = GgufVocabulary(headers[0].path, headers[0].metadata).end_ids()
    end_ids = sorted({*end_ids, *model.generation_config["eos_token_id"]})
    generation = model.generation_config | found.sampling | {"eos_token_id": end_ids}
    return ModelFiles(found.folder, source, generation, Path(headers[0].path), model.image_processor_config)


def find_tokenizer(repository: Repository) -> Path:
    """Returns a folder or a GGUF file. A GGUF model is downloaded only if its repository has no tokenizer's files."""
    search = GgufSearch(repository)
    if found := search.find_named():
        return found.parts[0]
    cached = repository.cached_folder()
    if not (cached and any(cached.rglob("*.gguf"))) and any((folder := repository.folder()).glob("tokenizer*")):
        return folder
    return found.parts[0] if (found := search.find()) else repository.folder()


def _read_config(repository: Repository, folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = (
            "it is a LoRA adapter, so pass it beside its base model"
            if is_adapter
            else "name a transformers model or a GGUF file"
        )
        raise InvalidInputError(f"{repository.name} has no config.json: {hint}.", "model")
    return read_json(folder / "config.json")


def _with_quantization(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Gathers the quantization's settings under quantization_config, from wherever the checkpoint has them."""
    inner = config["text_config"].get("quantization_config") if isinstance(config.get("text_config"), dict) else None
    settings = config.get("quantization_config") or inner or config.get("compression_config") or {}
    if not isinstance(settings, dict):
        raise InvalidInputError("quantization_config in config.json must be an object.", "model")
    for name, method in _QUANTIZATION_FILES.items():
        if (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name) | settings
    return config | {"quantization_config": settings}


def _weight_files(
    repository: Repository, folder: Path, config: Mapping[str, Any], before_download: BeforeDownload | None
) -> list[Path]:
    """Returns the safetensors files, or only if there are none the pickles."""
    others = []
    if settings := config["quantization_config"]:  # AutoGPTQ's names
        default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        others.append(f"{settings.get('model_file_base_name') or default}.safetensors")
    has_pickles = any((folder / name).exists() for name in (_PICKLE, _PICKLE + _INDEX))
    try:
        if paths := _fetch_weights(repository, folder, _SAFETENSORS, others, before_download):
            return paths
    except InvalidInputError:  # offline, it may be unknown that there are no safetensors
        if not has_pickles:
            raise
    is_on_hub = commit_of(folder) and not Path(repository.name).expanduser().is_dir()
    if has_pickles or (is_on_hub and {_PICKLE, _PICKLE + _INDEX} & set(repository.listing().names)):
        require_torch(repository.name)
        if not has_pickles:
            repository.folder([_PICKLE + _INDEX])
        if paths := _fetch_weights(repository, folder, _PICKLE, [], before_download):
            return paths
    raise InvalidInputError(
        f"{repository.name} has no {_SAFETENSORS}, {_PICKLE} or GGUF file: download it again, or load it with "
        "transformers and call save_pretrained to convert it.",
        "model",
    )


def _fetch_weights(
    repository: Repository, folder: Path, single: str, others: list[str], before_download: BeforeDownload | None
) -> list[Path]:
    """Returns the file `single`, or its shards, or one of `others`, or nothing."""
    choices, shards, index = [[name] for name in (single, *others)], [], folder / (single + _INDEX)
    if index.exists() and not (folder / single).exists():  # saving again leaves an old index behind
        files = read_json(index).get("weight_map")
        if not (files and isinstance(files, dict)):
            raise InvalidInputError(f"{index} has no weight_map: download it again.", "model")
        choices.insert(0, shards := sorted(set(map(str, files.values()))))

    def is_here(names: list[str]) -> bool:
        return all((folder / name).exists() for name in names)

    for names in sorted(choices, key=is_here, reverse=True):
        if not is_here(names):
            repository.folder(names, before_download)
        if is_here(names):
            return [folder / name for name in names]
    if shards:
        missing = next(name for name in shards if not (folder / name).exists())
        raise InvalidInputError(
            f"{repository.name} lacks {missing}, which its index lists: download it again.", "model"
        )
    return []
