"""The routes that generate text. Each hands its body to a protocol, and sends what comes back."""

from fastapi import APIRouter, Response

from outlast.protocols.anthropic import messages
from outlast.protocols.anthropic.messages_input import MessagesBody
from outlast.protocols.openai import chat, completions
from outlast.protocols.schemas import ChatBody, CompletionBody
from outlast.server.http.bodies import BoundedJsonRoute, Json, response_of
from outlast.server.state import CallerOf, ServerOf

router = APIRouter(route_class=BoundedJsonRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "generate", caller)
    return response_of(await chat.create(model, caller, body))


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "generate", caller)
    return response_of(await completions.create(model, caller, body))


@router.post("/v1/messages")
async def create_message(body: MessagesBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "generate", caller)
    return response_of(await messages.create(model, caller, body))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, caller: CallerOf, server: ServerOf) -> Response:
    return Json(await messages.count_tokens(server.find(body.model, "generate"), caller, body))
