"""The server's state, and the FastAPI dependencies that give a route that state and its `Caller`."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, cast

from fastapi import Depends, Request

from outlast.common.errors import EngineDeadError, InvalidInputError
from outlast.protocols.errors import StatusError
from outlast.protocols.service import Caller, Job, name_among
from outlast.server.database import open_database
from outlast.server.models.loader import Loader, Slot
from outlast.server.models.model import Model
from outlast.server.options import ServerOptions
from outlast.stored.database import Database
from outlast.stored.store import Store

CALLER = "outlast.caller"  # the key of a POST request's `Caller` in its ASGI scope
TENANT = "outlast.tenant"  # and of the number of any request's API key, from 1
_JOBS = {
    "generate": "generate text",
    "embed": "make embeddings",
    "score": "score pairs of texts",
    "classify": "classify",
}


class ServerState:
    """Without a loader, the models are always loaded. `failures` says, by name, why a listed model is not served."""

    def __init__(
        self,
        models: list[Model],
        options: ServerOptions,
        loader: Loader | None = None,
        failures: Mapping[str, str] = {},
        database: Database | None = None,
    ) -> None:
        self.models, self.options, self.loader, self.failures = models, options, loader, failures
        self.created, self.is_draining = int(time.time()), False
        self.max_sequences = sum(model.engine.executor.max_sequences for model in models)
        self.open_requests: Counter[int] = Counter()  # by tenant
        for model in models:
            model.engine.processor.name_tenants(options.api_key or ())
        database = database or open_database(None, options)
        self.store = Store(
            database, self.hold, self.open_requests, self.max_sequences, options.api_key or (), options.body_limit
        )

    def find(self, name: str | None, job: Job | None = None) -> Model:
        """Returns the named model, or else the first that can do the job. It may not be loaded."""
        able = [model for model in self.models if job is None or job in model.jobs]
        if job == "score":  # an embedder scores by cosine, which is a last resort
            able.sort(key=lambda model: "embed" in model.jobs)
        is_last_resort = not able or (job == "score" and "embed" in able[0].jobs)
        if not name and is_last_resort and self.failures:  # a model that failed may be the one for this job
            raise EngineDeadError(next(iter(self.failures.values())))
        found = self._named(name) if name else next(iter(able), self.models[0])
        if job and found not in able:
            others = f"Use {_some(able)}" if able else "This server has no model that can"
            raise InvalidInputError(f"The model `{found.name}` cannot {_JOBS[job]}. {others}.", "model")
        if not name and job not in (None, "generate") and found.displaces:  # two models' numbers cannot be compared
            raise EngineDeadError(f"{found.displaces} Name a model.")
        return found

    async def hold(self, name: str | None, job: Job | None, caller: Caller) -> Model:
        """Finds a model and loads it if need be. It stays loaded until `caller.cleanup` is closed, on this loop."""
        model = self.find(name, job)
        if self.loader:
            await self.loader.hold(model.name, caller.cleanup)
        return model

    def has_name(self, name: str) -> bool:
        return bool(name_among(name, self.failures)) or any(model.own_name(name) for model in self.models)

    def slot_of(self, model: Model) -> Slot | None:
        return self.loader.slots[model.name] if self.loader else None

    def error_of(self, model: Model) -> Exception | None:
        """Why the model cannot serve just now. Being unloaded is no error."""
        return model.engine.error or (slot.error if (slot := self.slot_of(model)) else None)

    def check_open(self) -> None:
        if self.is_draining:
            raise _shutting_down()

    def check_ready(self, name: str | None = None) -> None:
        """Raises unless the named model, or else any model, can serve."""
        self.check_open()
        if name and (error := self.error_of(self.find(name))):
            raise error
        # Only a request retries a failed load, and a load balancer sends none to a server that is not ready.
        slots = self.loader.slots.values() if self.loader else ()
        errors = [self.error_of(model) for model in self.models]
        if all(errors) and not any(slot.failure and not slot.is_resting for slot in slots):
            raise cast(Exception, errors[0])

    async def shut_down(self) -> None:
        """Ends each request that is still open with an error."""
        await self.store.stop()
        if self.loader:
            self.loader.fail_waiting(_shutting_down())
        await asyncio.gather(*(asyncio.to_thread(model.engine.shutdown) for model in self.models))

    def _named(self, name: str) -> Model:
        if model := next((model for model in self.models if model.own_name(name)), None):
            return model
        if failed := name_among(name, self.failures):
            raise EngineDeadError(self.failures[failed])
        message = f"The model `{name[:200]}` does not exist. This server has {_some(self.models, 'and')}."
        raise StatusError(404, message, "model")


def _some(models: list[Model], conjunction: str = "or") -> str:
    *others, last = (f"`{model.name}`" for model in models)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _shutting_down() -> StatusError:
    return StatusError(503, "The server is shutting down. Try again.", headers={"Connection": "close"})


async def _state(request: Request) -> ServerState:
    return cast(ServerState, request.app.state.server)


async def _caller(request: Request) -> Caller:
    return cast(Caller, request.scope[CALLER])


async def _tenant(request: Request) -> int:
    return int(request.scope.get(TENANT, 0))


ServerOf = Annotated[ServerState, Depends(_state)]
CallerOf = Annotated[Caller, Depends(_caller)]
TenantOf = Annotated[int, Depends(_tenant)]
