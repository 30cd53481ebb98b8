"""One model of a server."""

from outlast.common import checks
from outlast.engine.core import Engine
from outlast.frontend.adapters import LoRARequest
from outlast.protocols.service import Service
from outlast.server.options import ModelOptions


class Model(Service):
    """Its tokenizer and settings can always be used. Submitting a request needs `ServerState.hold`."""

    def __init__(self, engine: Engine, options: ModelOptions, names: str | list[str] | None) -> None:
        super().__init__(engine, options, names, reports_cache=options.enable_prompt_tokens_details)
        self.name, self.jobs = self.names[0], engine.settings.tasks
        self.displaces: str | None = None  # why a model that is listed before it is not served

    def add_adapter(self, name: str, path: str) -> None:
        adapter = LoRARequest(checks.text("lora_name", name, 1024), 1, checks.text("lora_path", path, 4096))
        self.engine.settings.adapters.resolve(adapter)
        if not name or name in self.names or self.adapters.setdefault(name, adapter) is not adapter:
            checks.refuse("lora_name", "a name that no model or adapter has yet", name)
