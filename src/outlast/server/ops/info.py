"""The routes that generate nothing: health probes, the model list, the tokenizer and the prefix cache."""

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Response

import outlast
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.request import Prompt
from outlast.protocols.errors import StatusError
from outlast.protocols.intake import chat_of
from outlast.protocols.schemas import DetokenizeBody, TokenizeBody
from outlast.protocols.service import name_among
from outlast.server.http.bodies import BoundedJsonRoute, Json
from outlast.server.models.model import Model
from outlast.server.state import CallerOf, ServerOf, ServerState

router = APIRouter(route_class=BoundedJsonRoute)


@router.get("/health")
@router.get("/ready")
@router.get("/ping")
@router.post("/ping")
async def health(server: ServerOf, model: str | None = None) -> Response:
    """Readiness: 200 while serving, even as a worker restarts. 503 while no worker can start, and after SIGTERM.

    Of several models one that can serve is enough, unless `model` asks about one.
    """
    server.check_ready(model)
    return Response()


@router.get("/live")
async def live() -> Response:
    """Liveness: 200 as long as this process runs. Restarting the server would not help a worker to start."""
    return Response()


@router.get("/version")
async def version() -> Response:
    return Json({"version": outlast.__version__})


@router.get("/load")
async def load(server: ServerOf) -> Response:
    stats = [model.engine.stats() for model in server.models]
    held_up = sum(map(server.loader.waiting_for, server.loader.slots)) if server.loader else 0
    return Json({"server_load": held_up + sum(each.running + each.waiting for each in stats)})


def _entry(server: ServerState, name: str, **fields: Any) -> dict[str, Any]:
    # Clients detect a vLLM server by its owner.
    return {"id": name, "object": "model", "created": server.created, "owned_by": "vllm", **fields, "permission": []}


def _model_entry(server: ServerState, model: Model, name: str) -> dict[str, Any]:
    config, adapter = model.engine.model_config, model.adapters.get(name)
    root, parent = (adapter.lora_path, model.name) if adapter else (config.model, None)
    entry = _entry(server, name, root=root, parent=parent, max_model_len=config.max_model_len)
    takes_images = model.engine.processor.images and model.engine.settings.max_images
    entry["input_modalities"] = ["text", "image"] if takes_images else ["text"]
    if slot := server.slot_of(model):
        error = server.error_of(model)
        entry |= {"tasks": model.jobs, "status": "failed" if error else slot.state.value, "error": error and str(error)}
    return entry


def _failed_entry(server: ServerState, name: str) -> dict[str, Any]:
    unknown = dict.fromkeys(("root", "parent", "max_model_len"))
    return _entry(server, name, **unknown, input_modalities=[], tasks=[], status="failed", error=server.failures[name])


@router.get("/v1/models")
async def list_models(server: ServerOf) -> Response:
    """Lists the models and LoRA adapters. Fails whenever /health does, since clusters use this route as a probe."""
    server.check_ready()
    entries = [_model_entry(server, each, name) for each in server.models for name in (*each.names, *each.adapters)]
    return Json({"object": "list", "data": entries + [_failed_entry(server, name) for name in server.failures]})


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, server: ServerOf) -> Response:
    if failed := name_among(model, server.failures):
        return Json(_failed_entry(server, failed))
    found = server.find(model)
    return Json(_model_entry(server, found, found.model_name(model)))


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, caller: CallerOf, server: ServerOf) -> Response:
    service = server.find(body.model)
    if body.messages is not None:
        given: Prompt = chat_of(service, body)
    elif body.prompt is not None:
        given = Prompt(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    else:
        raise InvalidInputError("Give either prompt or messages.", "prompt")
    ids = await service.engine.processor.tokenize(given, caller.tenant, caller.on_fetched)
    limit = service.engine.model_config.max_model_len
    pieces = await asyncio.to_thread(list, map(service.engine.tokenizer.piece, ids)) if body.return_token_strs else None
    return Json({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces})


@router.get("/tokenizer_info")
async def tokenizer_info(server: ServerOf, model: str | None = None) -> Response:
    """Returns the tokenizer's config, without this machine's paths, and the chat template in use."""
    if not server.options.enable_tokenizer_info_endpoint:
        raise StatusError(404, "The server has --no-enable-tokenizer-info-endpoint.")
    service = server.find(model)
    tokenizer = service.engine.tokenizer.public
    config = {
        name: value for name, value in tokenizer.init_kwargs.items() if not name.endswith(("_file", "_path", "_dir"))
    }
    config["tokenizer_class"] = type(tokenizer).__name__
    config["chat_template"] = service.options.chat_template or tokenizer.chat_template
    return Response(json.dumps(config, default=str), media_type="application/json")  # an AddedToken becomes its text


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(caller: CallerOf, server: ServerOf) -> Response:
    """Resets the prefix cache of the caller's API key. Running requests and other keys are unaffected."""
    resets = [asyncio.to_thread(model.engine.processor.reset_prefix_cache, caller.tenant) for model in server.models]
    if not all(await asyncio.gather(*resets)):
        raise StatusError(500, "The reset holds only until a restart: the state folder cannot be changed.")
    return Json({"success": True})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, server: ServerOf) -> Response:
    service = server.find(body.model)
    ids = checks.token_ids("tokens", body.tokens, service.engine.model_config.vocab_size)
    return Json({"prompt": await asyncio.to_thread(service.engine.tokenizer.decode, ids)})
