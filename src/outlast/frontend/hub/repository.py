"""A folder, or a name on the Hugging Face Hub whose files are fetched as they are needed."""

import contextlib
import glob
import importlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from outlast.common import environment
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_once
from outlast.frontend.hub.download import BeforeDownload, Download, Listing, RemoteFile

_METADATA_FILES = [
    "config.json",
    "*_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*.model",
    "*.tiktoken",
]
# A file with a control character in its name is passed over, since names reach the terminal.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def commit_of(folder: Path) -> str | None:
    """Returns the commit of a snapshot in the download cache. Later downloads pin it, since a branch may move."""
    return folder.name if folder.parent.name == "snapshots" else None


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    trust_remote_code: bool = False
    token: bool | str | None = field(default=None, repr=False)

    def folder(
        self,
        names: list[str] | None = None,
        before_download: BeforeDownload | None = None,
        listing: Listing | None = None,
    ) -> Path:
        """Returns the local folder, after downloading the named files or by default the configs and the tokenizer.

        `before_download` is called only if the cache lacks a named file. A `listing` saves asking the Hub for one.
        """
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local.absolute()
        if local.is_file():
            raise InvalidInputError(f"{self.name} is a file: name the folder that it is in.", "model")
        if environment.flag("VLLM_USE_MODELSCOPE"):
            return self._from_modelscope(names or _METADATA_FILES)
        download = self._download_of(names, listing) if names else None
        if download and download.missing:
            if before_download:
                before_download(download)
            download.require_room()
        elif download and (cached := self.cached_folder()) and cached.name == download.commit:
            return cached
        try:
            return self._from_hub(names, download).absolute()
        except Exception as error:  # the Hub's own errors, and its HTTP library's
            raise InvalidInputError(f"{self.name!r} {self._explain(error)}.", "model") from error

    def listing(self) -> Listing:
        """Asks the Hub which files the repository has."""
        from huggingface_hub import HfApi

        if environment.flag("VLLM_USE_MODELSCOPE"):
            raise InvalidInputError("With VLLM_USE_MODELSCOPE, download the GGUF file and name its path.", "model")
        try:
            info = HfApi(token=self.token).model_info(self.name, revision=self.revision)
        except Exception as error:  # the Hub's own errors, and its HTTP library's
            raise InvalidInputError(f"{self.name!r} {self._explain(error)}.", "model") from error
        names = (file.rfilename for file in info.siblings or ())
        return Listing(info.sha, [name for name in names if not _CONTROL.search(name)])

    def cached_folder(self) -> Path | None:
        """Returns the snapshot in the download cache, however incomplete, without asking the Hub."""
        from huggingface_hub import snapshot_download

        where: dict[str, Any] = {"revision": self.revision, "cache_dir": self.download_dir}
        try:
            return Path(snapshot_download(self.name, local_files_only=True, ignore_patterns="*", **where)).absolute()
        except (OSError, ValueError):
            return None

    def _download_of(self, names: list[str], listing: Listing | None = None) -> Download | None:
        """None if the Hub fails. The cache may still be enough, and otherwise the attempt says what is wrong."""
        from huggingface_hub import HfApi, constants
        from huggingface_hub.hf_api import RepoFile

        try:
            commit, listed = listing or self.listing()
        except InvalidInputError:
            return None
        if not commit:
            return None
        cache = Path(self.download_dir or constants.HF_HUB_CACHE).expanduser().absolute()
        storage, files = cache / f"models--{self.name.replace('/', '--')}", dict.fromkeys(listed, RemoteFile())
        if not (download := Download(self.name, commit, storage, files, ()).of(names)).missing:
            return download
        with contextlib.suppress(Exception):  # the Hub's own errors, and its HTTP library's. Sizes are then unknown
            for file in HfApi(token=self.token).list_repo_tree(self.name, revision=commit, recursive=True):
                if isinstance(file, RepoFile) and not _CONTROL.search(file.path):
                    files[file.path] = RemoteFile(file.size, file.lfs.sha256 if file.lfs else file.blob_id)
        return replace(download, files=files)

    def _from_hub(self, names: list[str] | None, download: Download | None) -> Path:
        from huggingface_hub import errors, hf_hub_download, snapshot_download

        from outlast.frontend.hub import transfer

        access: dict[str, Any] = {"cache_dir": self.download_dir, "token": self.token}
        patterns = list(map(glob.escape, names or ())) or _METADATA_FILES + ["*.py"] * self.trust_remote_code
        try:
            if download and download.missing:
                transfer.fetch(download, **access)
            folder = Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=patterns,
                    ignore_patterns=[f"*/{pattern}" for pattern in patterns],  # a star matches folders too
                    tqdm_class=transfer.HiddenBar,
                    **access,
                )
            )
        except errors.LocalEntryNotFoundError as error:
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                # A mirror's branch can be ahead of its files. Fetching one file reveals the commit that it has.
                file = Path(hf_hub_download(self.name, patterns[0], revision=self.revision, **access))
                if (commit := commit_of(file.parent)) not in (None, self.revision):
                    pinned = replace(self, revision=commit)
                    return pinned._from_hub(names, pinned._download_of(names) if names else None)
            # Other programs cache fewer metadata files, which are usually enough.
            partial = getattr(error, "snapshot_path", None)
            if names or not (partial and Path(partial, "config.json").exists()):
                raise
            warn_once(f"Going on with what the download cache has. {error}")
            return Path(partial)
        # Offline, an incomplete snapshot may be returned. This tells an uncached file from one that does not exist.
        for name in names or ():
            try:
                if not (folder / name).exists():
                    hf_hub_download(self.name, name, revision=folder.name, **access)
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):
                    raise
        return folder

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        causes = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        uncached = "is not a folder, nor complete in the download cache, and"
        meanings: dict[type[Exception], str] = {
            errors.HFValidationError: "is not a folder, nor a name that the Hugging Face Hub allows: check the path",
            errors.GatedRepoError: f"is gated: accept its terms at huggingface.co/{self.name}, and set HF_TOKEN",
            errors.RevisionNotFoundError: f"has no revision {self.revision!r} on the Hugging Face Hub: check it",
            errors.RepositoryNotFoundError: (
                "is not a folder, and the Hugging Face Hub has no such model: check the spelling, or set HF_TOKEN "
                "if it is private"
            ),
            errors.OfflineModeIsEnabled: f"{uncached} HF_HUB_OFFLINE is set: unset it, or pass a folder",
        }
        for kind, meaning in meanings.items():
            if any(isinstance(each, kind) for each in causes):
                return meaning
        for each in causes:
            if (response := getattr(each, "response", None)) is not None and (status := response.status_code) >= 400:
                said = f" ({message})" if (message := getattr(each, "server_message", None)) else ""
                way_out = "check HF_TOKEN and what it may read" if status in (401, 403) else "try again later"
                return f"{uncached} the Hugging Face Hub answers {status}{said}: {way_out}"
        if isinstance(error, errors.LocalEntryNotFoundError) or "Connect" in type(error).__name__:
            return f"{uncached} the Hugging Face Hub cannot be reached: check the network, or pass a folder"
        return (
            f"could not be fetched from the Hugging Face Hub ({' '.join(str(error).split())[:200]}): check the "
            "network, and that the download cache has room and can be written"
        )

    def _from_modelscope(self, patterns: list[str]) -> Path:
        try:
            download = importlib.import_module("modelscope").snapshot_download
            folder = download(self.name, revision=self.revision, cache_dir=self.download_dir, allow_patterns=patterns)
            return Path(folder)
        except Exception as error:
            raise InvalidInputError(
                f"VLLM_USE_MODELSCOPE is set, and the modelscope package could not fetch {self.name!r}: {error}",
                "model",
            ) from error
