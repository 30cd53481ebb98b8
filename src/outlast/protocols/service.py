"""The context that each protocol is given: the engine with its model's names, and the caller of one request."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from outlast.common import checks
from outlast.common.fair_queue import Share
from outlast.engine.core import Engine
from outlast.frontend.adapters import LoRARequest
from outlast.protocols.errors import StatusError
from outlast.protocols.options import RouteOptions

Job: TypeAlias = Literal["generate", "embed", "score", "classify"]


@dataclass
class Caller:
    """What the transport knows about a request."""

    tenant: int = 0  # the number of its API key, from 1
    request_id: str | None = None
    on_fetched: Callable[[int], None] = lambda size: None  # counts bytes fetched from image URLs, and may raise
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closing it aborts the request
    call: int = 0  # set on requests that together get one call's share of the engine
    cache_owner: str | None = ""  # as a `Prompt` has it

    def reply_id(self, prefix: str, in_body: str | None) -> str:
        """The transport's id comes before the body's, and without either the id is random."""
        return prefix + checks.text("request_id", self.request_id or in_body or uuid.uuid4().hex, 1024)


class Service:
    def __init__(
        self, engine: Engine, options: RouteOptions, names: str | list[str] | None, *, reports_cache: bool
    ) -> None:
        self.engine, self.options, self.reports_cache = engine, options, reports_cache
        self.names = [names] if isinstance(names, str) else names or [engine.model_config.model]
        self.adapters: dict[str, LoRARequest] = {}

    def share_of(self, caller: Caller) -> Share:
        return Share(caller.tenant, caller.call) if caller.call else self.engine.processor.new_share(caller.tenant)

    def check_health(self) -> None:
        if error := self.engine.error:
            raise error

    def own_name(self, asked: str) -> str | None:
        """Returns the name of this model or of an adapter that `asked` means, if any."""
        return name_among(asked, self.names) or name_among(asked, self.adapters)

    def model_name(self, asked: str | None) -> str:
        if not (name := self.own_name(asked) if asked else self.names[0]):
            message = f"The model `{str(asked)[:200]}` does not exist. This server has `{self.names[0]}`."
            raise StatusError(404, message, "model")
        return name


Hold: TypeAlias = Callable[[str | None, Job, Caller], Awaitable[Service]]
"""Finds a model by its name, and keeps it loaded until the caller's `cleanup` is closed."""


def name_among(asked: str, names: Container[str]) -> str | None:
    """As in Ollama, a name means the same with the tag :latest as without it."""
    return next((name for name in (asked, asked.removesuffix(":latest"), f"{asked}:latest") if name in names), None)
