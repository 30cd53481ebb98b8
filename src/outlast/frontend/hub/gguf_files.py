"""Finds the GGUF files that a name means: a file, a folder or Hub repository with a tag, or Ollama's model."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.frontend.hub import gguf_names, ollama
from outlast.frontend.hub.download import BeforeDownload, Listing
from outlast.frontend.hub.previews import preview
from outlast.frontend.hub.repository import Repository
from outlast.models.loading.gguf.header import is_gguf

_HUB_HOSTS = ("hf.co/", "huggingface.co/")


@dataclass(frozen=True)
class GgufFiles:
    folder: Path
    parts: list[Path]
    projectors: list[Path]  # the mmproj files that may be the model's, the most precise first
    has_other_models: bool = False  # to which those may belong
    are_paired: bool = False  # their publisher has put the model and the projectors together
    sampling: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GgufSearch:
    """A search for one name. It finds None if the name means a model in another format."""

    repository: Repository
    prefers_gguf: bool = False  # to safetensors beside it
    with_projector: bool = False
    headers_only: bool = False  # the weights will not be read
    before_download: BeforeDownload | None = None

    def find(self) -> GgufFiles | None:
        if found := self.find_named():
            return found
        name = self.repository.name
        if os.path.isdir(folder := Path(os.path.expanduser(name))):
            names = _names_in(folder)
            return self._in_folder(folder, names, None) if self._is_gguf_model(names) else None
        cached = self.repository.cached_folder()
        if cached and not self.prefers_gguf and _has_other_weights(_names_in(cached)):
            return None
        try:
            listing, problem = self._list(self.repository)
        except InvalidInputError:
            if self.prefers_gguf:
                raise
            return None  # fetching its config says what is wrong
        return self._on_hub(self.repository, listing, problem, None) if self._is_gguf_model(listing.names) else None

    def find_named(self) -> GgufFiles | None:
        """Takes only the names that can mean nothing but GGUF."""
        name = self.repository.name
        path, (place, _, tag) = Path(os.path.expanduser(name)), name.rpartition(":")
        if os.path.isdir(path):
            return None
        if os.path.isfile(path):
            if not (gguf_names.has_suffix(name) or is_gguf(path)):
                raise InvalidInputError(f"{name} is a file, and not GGUF: name the folder that it is in.", "model")
            return self._at_file(path.absolute())
        if place and os.path.isdir(folder := Path(os.path.expanduser(place))):
            return self._in_folder(folder, _names_in(folder), tag)
        if not self.repository.revision and (stored := ollama.find_stored(name)):
            logger.info("Using the model that Ollama has stored as %s.", name)
            projectors = stored.projectors if self.with_projector else []
            return GgufFiles(
                stored.parts[0].parent, stored.parts, projectors, are_paired=True, sampling=stored.sampling
            )
        is_hosted = name.startswith(_HUB_HOSTS)
        if not (place or is_hosted or gguf_names.has_suffix(name)):
            return None
        owner, *rest = (place or name).split("/")[is_hosted:]
        if place and not rest:
            stores = ", ".join(map(str, ollama.stores()[:2]))
            raise InvalidInputError(f"Ollama has no model {name} in {stores}: pull it, or set OLLAMA_MODELS.", "model")
        is_path = not owner or owner.startswith((".", "~")) or (len(rest) == 1 and not place and os.path.isdir(owner))
        if is_path or not rest or os.path.isdir(f"{owner}/{rest[0]}"):
            raise InvalidInputError(f"{place or name} does not exist: check the path.", "model")
        repository = replace(self.repository, name=f"{owner}/{rest[0]}")
        return self._on_hub(repository, *self._list(repository), "/".join(rest[1:]) or (tag if place else None))

    def _is_gguf_model(self, names: list[str]) -> bool:
        return self.prefers_gguf or (bool(gguf_names.models_among(names)) and not _has_other_weights(names))

    def _at_file(self, path: Path) -> GgufFiles:
        return self._files(path.parent, _names_in(path.parent, depth=1), path.name)

    def _in_folder(self, folder: Path, names: list[str], tag: str | None) -> GgufFiles:
        return self._files(folder.absolute(), names, _choose(str(folder), names, tag))

    def _files(self, folder: Path, names: list[str], chosen: str) -> GgufFiles:
        parts = gguf_names.parts_of(chosen)
        if missing := next((part for part in parts if not (folder / part).exists()), None):
            raise InvalidInputError(f"{folder} lacks {missing}, one of the model's {len(parts)} files.", "model")
        projectors = gguf_names.by_precision(filter(gguf_names.is_projector, names)) if self.with_projector else []
        has_others = not all(_is_same_model(name, chosen) for name in gguf_names.models_among(names))
        return GgufFiles(folder, [folder / name for name in parts], [folder / name for name in projectors], has_others)

    def _list(self, repository: Repository) -> tuple[Listing, InvalidInputError | None]:
        """Lists a repository's files. If the Hub fails, it lists the cached ones and returns the failure too."""
        try:
            return repository.listing(), None
        except InvalidInputError as error:
            if not (cached := repository.cached_folder()):
                raise
            return Listing(None, _names_in(cached)), error

    def _on_hub(
        self, repository: Repository, listing: Listing, problem: InvalidInputError | None, tag: str | None
    ) -> GgufFiles:
        names = listing.names
        try:
            chosen = _choose(repository.name, names, tag)
        except InvalidInputError as error:
            raise problem or error from None
        parts = gguf_names.parts_of(chosen)
        if missing := next((part for part in parts if part not in names), None):
            raise problem or InvalidInputError(f"{repository.name} lacks {missing}, a part of the model.", "model")
        projectors = gguf_names.by_precision(filter(gguf_names.is_projector, names)) if self.with_projector else []
        own = [name for name in projectors if _is_same_model(name, chosen)]
        wanted = parts + (own or projectors)[:1]
        folder = repository.cached_folder()
        is_cached = folder and all((folder / name).exists() for name in wanted)
        if self.headers_only and not is_cached:
            folder = preview(repository, wanted) or repository.folder(wanted, self.before_download, listing)
        elif not (folder and problem):
            folder = repository.folder(wanted, self.before_download, listing)
        return replace(self._files(folder, [*wanted, *gguf_names.models_among(names)], chosen), are_paired=True)


def _choose(place: str, names: list[str], tag: str | None) -> str:
    if tag and tag in names:
        return tag
    if not (models := gguf_names.models_among(names)):
        raise InvalidInputError(
            f"{place} has no GGUF model: name one that has, or leave out the tag and format.", "model"
        )
    chosen = gguf_names.choose_model(place, models, tag := None if tag == "latest" else tag)
    if not tag:
        others = sorted(set(map(gguf_names.tag_of, models)) - {gguf_names.tag_of(chosen), ""})
        logger.info("Using %s.%s", chosen, f" Name {place}:TAG for one of {', '.join(others)}." if others else "")
    return chosen


def _is_same_model(name: str, other: str) -> bool:
    return gguf_names.stem_of(name) == gguf_names.stem_of(other)


def _has_other_weights(names: list[str]) -> bool:
    top = [name for name in names if "/" not in name]
    weights = (name for name in top if name.endswith(".safetensors") or name.startswith("pytorch_model"))
    return "config.json" in top and any(weights)


def _names_in(folder: Path, depth: int = 3) -> list[str]:
    paths = (path for level in range(depth) for path in folder.glob("*/" * level + "*.*"))
    return [path.relative_to(folder).as_posix() for path in paths]
