"""The context that each protocol is given: the engine with its served models, and the caller of one request."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.engine.core import Engine
from outlast.frontend.adapters import LoRARequest
from outlast.protocols.errors import StatusError
from outlast.protocols.options import RouteOptions


@dataclass
class Caller:
    """What the transport knows about a request."""

    tenant: int = 0  # the number of its API key, from 1
    request_id: str | None = None
    on_fetched: Callable[[int], None] = lambda size: None  # counts bytes fetched from image URLs, and may raise
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closing it aborts the request


class Service:
    def __init__(
        self, engine: Engine, options: RouteOptions, names: str | list[str] | None, *, reports_cache: bool
    ) -> None:
        self.engine, self.options, self.reports_cache = engine, options, reports_cache
        self.names = [names] if isinstance(names, str) else names or [engine.model_config.model]
        self.adapters: dict[str, LoRARequest] = {}

    def check_health(self) -> None:
        if error := self.engine.error:
            raise error

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names and asked not in self.adapters:
            message = f"The model `{asked[:200]}` does not exist. This server has `{self.names[0]}`."
            raise StatusError(404, message, "model")
        return asked or self.names[0]
