"""Finds a model that Ollama has stored, by its name there. It only reads Ollama's folders."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_once
from outlast.models.config import read_json

_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)  # host/space/model:tag
_PUBLIC_HOSTS = ("ollama.com", "registry.ollama.ai")
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_LAYER = "application/vnd.ollama.image."
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")}
_SAMPLING["repeat_penalty"] = "repetition_penalty"


class OllamaModel(NamedTuple):
    parts: list[Path]
    projectors: list[Path]
    sampling: dict[str, Any]  # as generation_config.json would have it


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    """Either layers, or a list of manifests for different runners. An entry of such a list may be only a digest."""

    layers: list[_Layer] | None = None
    manifests: "list[_Manifest] | None" = None
    runner: str = ""
    digest: str = ""


def stores() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(path)) for path in ([given] if given else ["~/.ollama/models", *_SERVICE_STORES])]


def find_stored(name: str) -> OllamaModel | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    host, space, model, tag = match.groups()
    hosts = _PUBLIC_HOSTS if not host or host.lower() in _PUBLIC_HOSTS else (host, host.replace(":", "%3A"))
    for store in stores():
        for folder in ("manifests-v2", "manifests"):
            for each in hosts:
                if path := _file_at(store / folder, each, space or "library", model, tag or "latest"):
                    return _read_model(name, store, path)
    return None


def _file_at(path: Path, *names: str) -> Path | None:
    """Follows names in any case, as Ollama does. A folder that cannot be read counts as empty."""
    try:
        for name in names:
            path = next(entry for entry in path.iterdir() if entry.name.lower() == name.lower())
        return path if path.is_file() else None
    except (OSError, StopIteration):
        return None


def _read_model(name: str, store: Path, path: Path) -> OllamaModel:
    manifest = _read_manifest(path)
    # Only one runner's files are pulled, and llama.cpp's are standard GGUF.
    children = sorted(manifest.manifests or [manifest], key=lambda child: child.runner != "llamacpp")
    for child in children:
        if child.digest and not child.layers:
            if not (stored := _blob(store, child.digest)).exists():
                continue
            child = _read_manifest(stored)
        blobs: dict[str, list[Path]] = {}
        for layer in child.layers or ():
            blobs.setdefault(layer.media_type.removeprefix(_LAYER), []).append(_blob(store, layer.digest))
        if "model" in blobs and all(map(os.path.exists, blobs["model"])):
            return _model_of(name, blobs)
    raise InvalidInputError(
        f"Ollama lists {name}, and {store} has no GGUF file for it: it is a cloud or MLX model, or is incomplete.",
        "model",
    )


def _model_of(name: str, blobs: dict[str, list[Path]]) -> OllamaModel:
    if "adapter" in blobs:
        raise InvalidInputError(f"Ollama's {name} has a GGUF adapter, which Outlast does not read: merge it.", "model")
    if "system" in blobs or "messages" in blobs:
        warn_once(f"The system prompt and messages in the Modelfile of {name} are not used: send them with a request.")
    params = read_json(blobs["params"][0]) if "params" in blobs else {}
    sampling = {ours: params[theirs] for theirs, ours in _SAMPLING.items() if theirs in params}
    return OllamaModel(blobs["model"], blobs.get("projector", []), sampling)


def _read_manifest(path: Path) -> _Manifest:
    try:
        return msgspec.convert(read_json(path), _Manifest)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{path} is not one of Ollama's manifests ({error}): pull it again.", "model") from None


def _blob(store: Path, digest: str) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        raise InvalidInputError(f"A manifest in {store} has the digest {digest[:80]!r}: pull the model again.", "model")
    return store.absolute() / "blobs" / digest.replace(":", "-")
