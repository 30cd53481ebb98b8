"""Loads LoRA adapters into a backend's slots."""

from typing import Any

from outlast.backends.protocol import Backend
from outlast.common.ipc.worker_config import Adapter
from outlast.models.decoder import Decoder
from outlast.models.loading.lora import AdapterFiles


class AdapterLoader:
    def __init__(self, backend: Backend[Any], model: Decoder) -> None:
        self._backend, self._model = backend, model
        self._fitting: set[bytes] = set()  # known to have been trained over this model's embeddings

    def load(self, adapter: Adapter, slot: int) -> None:
        self._backend.load_adapter(slot, self._checked(adapter).read())

    def _checked(self, adapter: Adapter) -> AdapterFiles:
        files = AdapterFiles(adapter, self._model)
        if adapter.digest not in self._fitting:
            files.check_base(self._backend.encoder_ops())
            self._fitting.add(adapter.digest)
        return files
