"""`outlast pull`, `list` and `rm`: the models in Hugging Face's download cache."""

import dataclasses
from collections.abc import Iterable, Iterator
from datetime import datetime

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from outlast.api.resolving import settings
from outlast.api.resolving.state import without_state
from outlast.common.errors import InvalidInputError
from outlast.common.logs import gib
from outlast.frontend.adapters import LoRARequest
from outlast.frontend.hub import gguf_names
from outlast.server.options import Listed

_WEIGHT_FORMATS = {".safetensors": "safetensors", ".bin": "pytorch", ".onnx": "onnx"}


def pull(models: list[Listed]) -> None:
    """Downloads what serving these models with these options needs, and checks that Outlast can read it."""
    for listed in models:
        args = without_state(listed.args)
        # Any machine has the native backend, such as one that builds an image.
        resolved = settings.resolve(args, "native", only_downloads=True)
        resolved.tokenizer_path()
        for name, path in listed.adapters:
            resolved.adapters.resolve(LoRARequest(name, 1, path))
        print(f"{listed.args.model} is in {resolved.files.gguf_file or resolved.files.folder}")


@dataclasses.dataclass
class _Download:
    """One GGUF model of a repository, or else the repository. It has the files of every revision."""

    name: str  # as `outlast serve` takes it
    form: str
    cache: HFCacheInfo  # without other repositories, since a revision is deleted by a commit that their copies share
    repository: CachedRepoInfo
    files: list[CachedFileInfo]


def list_downloads(download_dir: str | None) -> None:
    rows = [("NAME", "FORMAT", "SIZE", "DOWNLOADED")]
    for each in _downloads(download_dir):
        times = [file.blob_last_modified for file in each.files] or [each.repository.last_modified]
        modified = datetime.fromtimestamp(max(times))
        rows.append((each.name, each.form, gib(_size_bytes(each.files)), f"{modified:%Y-%m-%d}"))
    width = max(len(name) for name, *_ in rows)
    for name, form, size, day in rows:
        print(f"{name:{width}}  {form:11}  {size:>10}  {day}")


def remove(names: list[str], download_dir: str | None) -> None:
    """Deletes repositories, or single GGUF models. If a name is unknown, nothing is deleted."""
    downloads = list(_downloads(download_dir))
    named = [(_without_host(name).lower(), each) for name in names for each in _named(name, downloads)]
    chosen = [each for _, each in named]
    for repository in dict.fromkeys(each.repository for each in chosen):
        own = [each for each in downloads if each.repository is repository and each in chosen]
        left = _files_of(repository).keys() - {file for each in own for file in each.files}
        is_named_whole = (repository.repo_id.lower(), own[0]) in named
        if is_named_whole or all(gguf_names.is_projector(file.file_name) for file in left):
            deletion = own[0].cache.delete_revisions(*(revision.commit_hash for revision in repository.revisions))
            deletion.execute()
            print(f"Deleted {repository.repo_id}, {gib(deletion.expected_freed_size)}.")
            continue
        for each in own:
            _delete_files(each)
            print(f"Deleted {each.name}, {gib(_size_bytes(each.files))}.")


def _downloads(download_dir: str | None) -> Iterator[_Download]:
    try:
        whole = scan_cache_dir(download_dir)
    except CacheNotFound:
        return
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"The download cache cannot be read: {error}", "download_dir") from None
    for repository in sorted(whole.repos, key=lambda each: each.repo_id.lower()):
        if repository.repo_type != "model":
            continue
        cache = dataclasses.replace(whole, repos=frozenset([repository]))
        files = _files_of(repository)
        models = gguf_names.models_among(files.values())
        claimed = set[CachedFileInfo]()
        for model in models:
            name, parts = gguf_names.address_of(repository.repo_id, model, models), gguf_names.parts_of(model)
            claimed.update(own := [file for file, path in files.items() if path in parts])
            yield _Download(name, "gguf", cache, repository, own)
        rest = list(files.keys() - claimed)
        suffixes = {file.file_path.suffix for file in rest}
        form = next((name for suffix, name in _WEIGHT_FORMATS.items() if suffix in suffixes), None)
        if repository.revisions and (form or not models):  # an interrupted download may have no file yet
            yield _Download(repository.repo_id, form or "other", cache, repository, rest)


def _files_of(repository: CachedRepoInfo) -> dict[CachedFileInfo, str]:
    """Returns each file with its path in the repository."""
    return {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repository.revisions
        for file in revision.files
    }


def _without_host(name: str) -> str:
    return name.removeprefix("hf.co/").removeprefix("huggingface.co/")


def _named(name: str, downloads: list[_Download]) -> list[_Download]:
    """Case matters only if the cache has the repository under two spellings."""
    wanted = _without_host(name)
    found = [each for each in downloads if wanted.lower() in (each.name.lower(), each.repository.repo_id.lower())]
    if len({each.repository.repo_id for each in found}) > 1:
        found = [each for each in found if wanted.startswith(each.repository.repo_id)]
    if not found:
        raise InvalidInputError(f"The download cache has no {name}. `outlast list` shows what it has.", "model")
    return found


def _delete_files(download: _Download) -> None:
    """Deletes a part of a revision. Files with the same content share one blob."""
    others = (file for file in _files_of(download.repository) if file not in download.files)
    blobs = {file.blob_path for file in download.files} - {file.blob_path for file in others if file.file_path.exists()}
    store = (download.repository.repo_path / "blobs").resolve()
    blobs = {path for path in blobs if path.parent.resolve() == store}  # a link may lead to the user's own file
    for file in download.files:
        file.file_path.unlink()
    dataclasses.replace(download.cache.delete_revisions(), blobs=frozenset(blobs)).execute()


def _size_bytes(files: Iterable[CachedFileInfo]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())
