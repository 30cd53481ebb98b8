"""The server's state, and the FastAPI dependencies that give a route that state and its `Caller`."""

import time
from typing import Annotated, cast

from fastapi import Depends, Request

from outlast.common import checks
from outlast.engine.core import Engine
from outlast.frontend.adapters import LoRARequest
from outlast.protocols.errors import StatusError
from outlast.protocols.service import Caller, Service
from outlast.server.options import ServerOptions

CALLER = "outlast.caller"  # the key of a POST request's `Caller` in its ASGI scope


class ServerState(Service):
    options: ServerOptions

    def __init__(self, engine: Engine, options: ServerOptions, names: str | list[str] | None) -> None:
        super().__init__(engine, options, names, reports_cache=options.enable_prompt_tokens_details)
        self.created, self.is_draining = int(time.time()), False

    def add_adapter(self, name: str, path: str) -> None:
        adapter = LoRARequest(checks.text("lora_name", name, 1024), 1, checks.text("lora_path", path, 4096))
        self.engine.settings.adapters.resolve(adapter)
        if not name or name in self.names or self.adapters.setdefault(name, adapter) is not adapter:
            checks.refuse("lora_name", "a name that no model or adapter has yet", name)

    def check_open(self) -> None:
        if self.is_draining:
            raise StatusError(503, "The server is shutting down. Try again.", headers={"Connection": "close"})

    def check_ready(self) -> None:
        self.check_open()
        self.check_health()


async def _state(request: Request) -> ServerState:
    return cast(ServerState, request.app.state.service)


async def _caller(request: Request) -> Caller:
    return cast(Caller, request.scope[CALLER])


ServiceOf = Annotated[ServerState, Depends(_state)]
CallerOf = Annotated[Caller, Depends(_caller)]
