"""The routes of Ollama's API."""

import asyncio
import functools
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from fastapi import APIRouter, Request, Response

from outlast.common.logs import warn_once
from outlast.protocols.errors import StatusError
from outlast.protocols.ollama import catalog, chat, embed, generate
from outlast.protocols.ollama.bodies import EmbedBody, GenerateBody, OlderEmbedBody, OllamaChatBody, RunBody, ShowBody
from outlast.protocols.ollama.replies import Stopwatch, head
from outlast.protocols.service import Caller, Job
from outlast.server.http.bodies import BoundedJsonRoute, Json, response_of
from outlast.server.models.model import Model
from outlast.server.models.residency import State
from outlast.server.state import CallerOf, ServerOf, ServerState

router = APIRouter(route_class=BoundedJsonRoute)

_LINES = "application/x-ndjson"
_FOR_EVER = timedelta(days=36500)
_OPERATORS_JOB = "The server's operator chooses its models:"
_REFUSED = {
    "pull": f"{_OPERATORS_JOB} list this one in `outlast serve`, which downloads it",
    "delete": f"{_OPERATORS_JOB} `outlast rm` deletes a downloaded one",
    "copy": f"{_OPERATORS_JOB} --served-model-name gives one more names",
    "create": f"{_OPERATORS_JOB} the `models` of --config give each its template and options",
    "blobs/{digest}": f"{_OPERATORS_JOB} `outlast serve` takes a GGUF file or a folder",
    "push": "Outlast uploads no models",
}

_card = functools.cache(catalog.Card)


async def _hold(server: ServerState, body: RunBody, job: Job | None, caller: Caller) -> tuple[Model, Stopwatch]:
    stopwatch = Stopwatch()
    model = await server.hold(body.model, job, caller)
    stopwatch.on_loaded()
    _keep_alive(server, model, body)
    return model, stopwatch


def _keep_alive(server: ServerState, model: Model, body: RunBody) -> None:
    if body.keep_alive is None:
        return
    if server.loader:
        server.loader.keep_for(model.name, body.keep_alive)
    else:
        warn_once("keep_alive is ignored: a server with one model keeps it loaded.")


async def _load_or_unload(server: ServerState, body: RunBody, caller: Caller, content: dict[str, Any]) -> Response:
    """Answers a request that has no prompt."""
    model, unloads = server.find(body.model), body.keep_alive == 0 and bool(server.loader)
    if unloads:
        _keep_alive(server, model, body)
    else:
        await _hold(server, body, None, caller)
    reason = "unload" if unloads else "load"
    return Json(head(body.model or model.name) | content | {"done": True, "done_reason": reason})


@router.post("/api/chat")
async def ollama_chat(body: OllamaChatBody, caller: CallerOf, server: ServerOf) -> Response:
    if body.is_empty:
        return await _load_or_unload(server, body, caller, chat.NO_CONTENT)
    model, stopwatch = await _hold(server, body, "generate", caller)
    return response_of(await chat.create(model, caller, body, stopwatch), _LINES)


@router.post("/api/generate")
async def ollama_generate(body: GenerateBody, caller: CallerOf, server: ServerOf) -> Response:
    if body.is_empty:
        return await _load_or_unload(server, body, caller, generate.NO_CONTENT)
    model, stopwatch = await _hold(server, body, "generate", caller)
    return response_of(await generate.create(model, caller, body, stopwatch), _LINES)


@router.post("/api/embed")
async def ollama_embed(body: EmbedBody, caller: CallerOf, server: ServerOf) -> Response:
    model, stopwatch = await _hold(server, body, "embed", caller)
    return response_of(await embed.create(model, caller, body, stopwatch))


@router.post("/api/embeddings")
async def ollama_embeddings(body: OlderEmbedBody, caller: CallerOf, server: ServerOf) -> Response:
    model, _ = await _hold(server, body, "embed", caller)
    return response_of(await embed.create_one(model, caller, body))


@router.get("/api/tags")
@router.head("/api/tags", include_in_schema=False)
async def ollama_tags(server: ServerOf) -> Response:
    """Lists the models that a request can name, loaded or not."""
    cards = {model: await asyncio.to_thread(_card, model) for model in server.models}
    entries = [card.listed(name) for model, card in cards.items() for name in (*model.names, *model.adapters)]
    return Json({"models": entries})


@router.get("/api/ps")
async def ollama_ps(server: ServerOf) -> Response:
    """Lists the models that are loaded."""
    entries = []
    for model in server.models:
        card, slot, stays = await asyncio.to_thread(_card, model), server.slot_of(model), _FOR_EVER.total_seconds()
        if slot:
            stays = min(stays, slot.keep_s, slot.leaves_at - time.monotonic())
        if not slot or slot.state is State.LOADED:
            entries.append(
                card.running(slot.size_bytes if slot else None, datetime.now(UTC) + timedelta(seconds=stays))
            )
    return Json({"models": entries})


@router.post("/api/show")
async def ollama_show(body: ShowBody, server: ServerOf) -> Response:
    model = server.find(body.model or body.name)
    return Json(await asyncio.to_thread(lambda: _card(model).shown(verbose=bool(body.verbose))))


@router.get("/api/version")
@router.head("/api/version", include_in_schema=False)
async def ollama_version() -> Response:
    """The version of Ollama whose API this is. /version has Outlast's."""
    return Json({"version": catalog.VERSION})


@router.head("/", include_in_schema=False)
async def heartbeat() -> Response:
    return Response()


async def _refuse(http: Request) -> Response:
    path = http.scope["route"].path
    raise StatusError(400, f"{path} is not supported. {_REFUSED[path.removeprefix('/api/')]}.")


for _name in _REFUSED:
    router.add_api_route(f"/api/{_name}", _refuse, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)
