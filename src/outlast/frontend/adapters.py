"""`LoRARequest`, and how it is resolved to an adapter that has been checked against the model."""

import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import Adapter
from outlast.frontend.hub.repository import Repository
from outlast.models.decoder import Decoder
from outlast.models.loading import lora

_CACHE_ENTRIES = 1024


@dataclass(unsafe_hash=True)
class LoRARequest:
    """A LoRA adapter. Its files identify it; the name and the id are only the caller's labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    """A folder, or a name on the Hugging Face Hub."""
    lora_local_path: str | None = None  # the older name of lora_path
    base_model_name: str | None = None

    def __post_init__(self) -> None:
        checks.integer("lora_int_id", self.lora_int_id, 1)
        self.lora_path = self.lora_path or self.lora_local_path or ""

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


class Adapters:
    def __init__(self, model: Decoder, hub: Repository, *, enabled: bool, max_rank: int | None) -> None:
        self._model, self._hub, self._enabled, self._max_rank = model, hub, enabled, max_rank
        self._folder = functools.lru_cache(_CACHE_ENTRIES)(self._find_folder)
        self._check = functools.lru_cache(_CACHE_ENTRIES)(self._check_files)

    def resolve(self, request: object) -> Adapter:
        if not isinstance(request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", request)
        if not self._enabled:
            raise InvalidInputError("A lora_request needs an engine with enable_lora=True.", "lora_request")
        if not isinstance(request.lora_path, str | os.PathLike) or not request.lora_path:
            checks.refuse("lora_path", "a folder or a Hugging Face name", request.lora_path)
        adapter = lora.identify_adapter(self._folder(os.fspath(request.lora_path)))
        self._check(adapter)
        return adapter

    def _find_folder(self, name: str) -> Path:
        return dataclasses.replace(self._hub, name=name, revision=None).folder(lora.FILES)

    def _check_files(self, adapter: Adapter) -> None:
        rank = lora.AdapterFiles(adapter, self._model).rank
        if self._max_rank and rank > self._max_rank:
            raise InvalidInputError(
                f"The LoRA adapter in {adapter.folder} has rank {rank}: raise max_lora_rank from {self._max_rank}.",
                "lora_request",
            )
