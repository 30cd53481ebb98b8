"""The engine's settings, with every argument checked and every default filled in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.state_folder import StateFolder
from outlast.frontend.adapters import Adapters
from outlast.frontend.hub.model_files import ModelFiles, find_tokenizer
from outlast.frontend.hub.repository import Repository
from outlast.frontend.images.media import Media
from outlast.frontend.pooling.settings import PoolingSettings
from outlast.models.vision import VisionFamily


@dataclass(frozen=True, kw_only=True)
class Settings:
    files: ModelFiles
    repository: Repository
    tokenizer: Repository | None  # if it is not with the model
    draft_tokenizer: tuple[Path, Repository] | None  # the draft model's, with where it came from
    code_revision: str | None
    vocab_size: int
    pooling: PoolingSettings | None  # for a model that embeds or classifies, and does not generate
    vision_family: VisionFamily | None
    max_images: int
    image_options: dict[str, Any]
    media: Media
    adapters: Adapters
    worker: WorkerConfig
    state_folder: StateFolder | None
    journal_bytes: int
    stall_timeout_s: float
    seed: int | None
    max_logprobs: int
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None
    template_kwargs: dict[str, Any]
    content_format: str
    constraint_defaults: dict[str, Any]
    expects_reasoning: bool
    shares_prefixes: bool
    honours_priority: bool
    logs_requests: bool
    logs_stats: bool
    max_log_len: int | None

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model does, among generate, embed, classify and score."""
        return self.pooling.tasks if self.pooling else ("generate",)

    def require(self, task: str) -> None:
        if task in self.tasks:
            return
        if not self.pooling:
            what, advice = "generates text", "To embed with it, start it with runner='pooling' (--runner pooling)."
        elif self.pooling.task == "embed":
            what, advice = "makes embeddings", "It can embed and score."
        else:
            what = f"is a classifier with {self.pooling.size} output{'s' * (self.pooling.size > 1)}"
            advice = f"It can {' and '.join(self.tasks)}."
        raise InvalidInputError(f"The model {what}, and cannot {task}. {advice}", "model")

    def tokenizer_path(self) -> Path:
        """Returns the folder or the GGUF file that has the tokenizer, after downloading it if need be."""
        return find_tokenizer(self.tokenizer) if self.tokenizer else self.files.tokenizer_path
