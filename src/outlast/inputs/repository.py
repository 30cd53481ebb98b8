"""A folder, or a name on the Hugging Face Hub whose files are fetched as they are needed."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path

from outlast.common import environment
from outlast.common.errors import InvalidInputError

_DESCRIPTIONS = [
    "config.json",
    "*_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
]


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    trust_remote_code: bool = False
    token: bool | str | None = field(default=None, repr=False)

    def folder(self, names: list[str] | None = None) -> Path:
        """Downloads these files, or by default the configs and the tokenizer."""
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local.absolute()
        if local.is_file():
            raise InvalidInputError(f"{self.name} is a file: name a folder of safetensors and its config.", "model")
        if environment.flag("VLLM_USE_MODELSCOPE"):
            return self._from_modelscope(names or _DESCRIPTIONS)
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.download_dir,
                    token=self.token,
                    allow_patterns=names or _DESCRIPTIONS + ["*.py"] * self.trust_remote_code,
                    ignore_patterns=None if names else "*/*",
                )
            )
        except Exception as error:  # the Hub's own errors, and its HTTP library's
            raise InvalidInputError(f"{self.name!r} {self._explain(error)}.", "model") from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        causes = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        meanings: dict[type[Exception], str] = {
            errors.HFValidationError: "is not a folder, nor a name that the Hugging Face Hub allows: check the path",
            errors.GatedRepoError: f"is gated: accept its terms at huggingface.co/{self.name}, and set HF_TOKEN",
            errors.RevisionNotFoundError: f"has no revision {self.revision!r} on the Hugging Face Hub: check it",
            errors.RepositoryNotFoundError: (
                "is not a folder, and the Hugging Face Hub has no such model: check the spelling, or set HF_TOKEN "
                "if it is private"
            ),
            errors.HfHubHTTPError: "",
            errors.LocalEntryNotFoundError: (
                "is not a folder or in the download cache, and the Hugging Face Hub cannot be reached: check the "
                "network and HF_HUB_OFFLINE, or pass a folder"
            ),
        }
        kind, meaning = next(
            ((kind, meaning) for kind, meaning in meanings.items() if any(isinstance(each, kind) for each in causes)),
            (Exception, ""),
        )
        said = " ".join(str(next((each for each in causes if isinstance(each, kind)), error)).split())[:200]
        return meaning or (
            f"is not a folder, and could not be fetched from the Hugging Face Hub ({said}): check the name, your "
            "access (HF_TOKEN), the network and the free disk space"
        )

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
