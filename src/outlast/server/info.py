"""The routes that generate nothing: probes, the model's entry and its tokenizer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

import outlast
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.prompts import Prompt, encode
from outlast.server.guards import BoundedJsonRoute
from outlast.server.responses import Json
from outlast.server.schemas import DetokenizeBody, TokenizeBody
from outlast.server.service import Service, ServiceOf

router = APIRouter(route_class=BoundedJsonRoute)

_MAX_TOKENIZE_BYTES = 2_000_000
_MISSING = {
    "embeddings or other pooling tasks": ["/v1/embeddings", "/pooling", "/classify", "/score", "/rerank"],
    "Responses API": ["/v1/responses"],
    "Messages API": ["/v1/messages", "/v1/messages/count_tokens"],
}


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(service: ServiceOf) -> Response:
    """200 while requests can be served, also during a restart. 503 while no worker can start."""
    service.check_health()
    return Response()


@router.get("/version")
async def version() -> Response:
    return Json({"version": outlast.__version__})


@router.get("/load")
async def load(service: ServiceOf) -> Response:
    stats = service.engine.stats()
    return Json({"server_load": stats.running + stats.waiting})


def _model_entry(service: Service, name: str) -> dict[str, Any]:
    config, adapter = service.engine.model_config, service.adapters.get(name)
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "vllm",  # clients recognise the dialect by this
        "root": adapter.lora_path if adapter else config.model,
        "parent": service.names[0] if adapter else None,
        "max_model_len": config.max_model_len,
        "permission": [],
    }


@router.get("/v1/models")
async def list_models(service: ServiceOf) -> Response:
    """Fails whenever /health does, since clusters probe it."""
    service.check_health()
    return Json(
        {"object": "list", "data": [_model_entry(service, name) for name in (*service.names, *service.adapters)]}
    )


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, service: ServiceOf) -> Response:
    return Json(_model_entry(service, service.model_name(model)))


def _refuse(path: str, missing: str) -> None:
    async def refuse() -> Response:
        checks.unsupported(path, missing)

    router.add_api_route(path, refuse, methods=["POST"], include_in_schema=False)


for _missing, _paths in _MISSING.items():
    for _path in _paths:
        _refuse(_path, _missing)


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, http: Request, service: ServiceOf) -> Response:
    service.model_name(body.model)
    tokenizer, book = service.engine.tokenizer, service.engine.rule_book
    if body.messages is not None:
        given = await asyncio.to_thread(service.render_chat, body.messages, body, body.add_special_tokens)
    elif body.prompt is not None:
        given = Prompt(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    else:
        raise InvalidInputError("Give either prompt or messages.", "prompt")

    def work(prompt: Prompt) -> Response:
        if (size := len(checks.text("prompt", prompt.text).encode())) > _MAX_TOKENIZE_BYTES:
            checks.refuse("prompt", f"at most {_MAX_TOKENIZE_BYTES:,} bytes of UTF-8", size)
        ids = encode(prompt, tokenizer)
        if book.vision and prompt.images:
            ids, _ = book.vision.expand(ids, book.vision.lay_out(prompt, book.max_model_len))
        pieces = list(map(tokenizer.piece, ids)) if body.return_token_strs else None
        limit = service.engine.model_config.max_model_len
        return Json({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces})

    return await service.with_pictures(http, given, work)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: ServiceOf) -> Response:
    service.model_name(body.model)
    ids = checks.token_ids("tokens", body.tokens, service.engine.model_config.vocab_size)
    return Json({"prompt": await asyncio.to_thread(service.engine.tokenizer.decode, ids)})
