"""Resolves a Hub name or a folder, once, to local files and plain data."""

import importlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outlast.common import environment
from outlast.common.errors import InvalidInputError
from outlast.common.messages import ModelSource
from outlast.models.checkpoint import index_tensors
from outlast.models.config import config_size
from outlast.models.families import find_family

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class Repository:
    """A folder, or a name on the Hugging Face Hub."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    trust_remote_code: bool = False
    token: bool | str | None = field(default=None, repr=False)

    def folder(self, patterns: list[str] | None = None) -> Path:
        """Downloads the files that match, by default all but the weights."""
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local.absolute()
        if environment.flag("VLLM_USE_MODELSCOPE"):
            return self._from_modelscope(patterns or _SMALL_FILES)
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.download_dir,
                    token=self.token,
                    allow_patterns=patterns or _SMALL_FILES + ["*.py"] * self.trust_remote_code,
                    ignore_patterns=None if patterns else "*/*",
                )
            )
        except Exception as error:  # the Hub's own errors, and its HTTP library's
            reason = " ".join(str(error).split())[:300]
            raise InvalidInputError(
                f"The model {self.name!r} is not a folder, and could not be fetched from the Hugging Face Hub. "
                f"Check the name, your access (HF_TOKEN) and the network. The Hub said: {reason}",
                "model",
            ) from error

    def _from_modelscope(self, patterns: list[str]) -> Path:
        try:
            download = importlib.import_module("modelscope").snapshot_download
            return Path(
                download(self.name, revision=self.revision, cache_dir=self.download_dir, allow_patterns=patterns)
            )
        except Exception as error:
            raise InvalidInputError(
                f"VLLM_USE_MODELSCOPE is set, and the modelscope package could not fetch {self.name!r}: {error}",
                "model",
            ) from error


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    source: ModelSource
    generation_config: dict[str, Any]


def resolve_model(repository: Repository, overrides: Mapping[str, Any]) -> ModelFiles:
    folder = repository.folder()
    config = _read_config(folder, overrides)
    names = [_SINGLE_FILE]
    if (folder / _INDEX).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    if not all((folder / name).exists() for name in names):
        folder = repository.folder(names)
    if missing := [name for name in names if not (folder / name).exists()]:
        raise InvalidInputError(
            f"{repository.name} has no {missing[0]}. Outlast reads weights from safetensors files only.", "model"
        )
    source = ModelSource(config, index_tensors(os.fspath(folder / name) for name in names))
    generation = folder / "generation_config.json"
    return ModelFiles(folder, source, read_json(generation) if generation.exists() else {})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"The model's {path} cannot be read: {error}", "model") from None
    if not isinstance(content, dict):
        raise InvalidInputError(f"The model's {path} must hold a JSON object.", "model")
    return content


def _read_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Without transformers, so that a worker can be loading during the seconds that its import takes."""
    saved = read_json(folder / "config.json")
    # Back to the older spelling, which overrides may use.
    for source in (saved, overrides):
        saved = saved | dict(source)
        if isinstance(rope := saved.get("rope_parameters"), dict) and "rope_theta" in rope:
            scaling = dict(saved.pop("rope_parameters"))
            saved |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling or None}
    find_family(str(saved.get("model_type")))  # before gigabytes are downloaded
    if saved.get("quantization_config"):
        raise InvalidInputError(
            "The checkpoint is quantized. Outlast reads 16- and 32-bit checkpoints, and can quantize them at "
            "load with quantization='int8'.",
            "model",
        )
    for name in ("vocab_size", "max_position_embeddings"):
        saved[name] = config_size(saved, name)
    return saved
