"""LoRA adapters, served as models of their own."""

import asyncio

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from outlast.common import checks, environment
from outlast.common.errors import InvalidInputError
from outlast.protocols.errors import StatusError
from outlast.protocols.schemas import AdapterBody
from outlast.server.http.bodies import BoundedJsonRoute
from outlast.server.state import ServerOf

router = APIRouter(route_class=BoundedJsonRoute)

_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def _check_allowed() -> None:
    if not environment.flag(_SWITCH):
        raise InvalidInputError(f"Clients may load and unload LoRA adapters only if the server has {_SWITCH}=1.")


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: AdapterBody, server: ServerOf) -> Response:
    _check_allowed()
    model = server.find(body.base_model_name, "generate")
    if server.has_name(body.lora_name):
        checks.refuse("lora_name", "a name that no model or adapter has yet", body.lora_name)
    await asyncio.to_thread(model.add_adapter, body.lora_name, body.lora_path or "")
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: AdapterBody, server: ServerOf) -> Response:
    """Unloads a LoRA adapter. Requests that already use it run to their end."""
    _check_allowed()
    if not any(model.adapters.pop(body.lora_name, None) for model in server.models):
        raise StatusError(404, f"There is no LoRA adapter named `{body.lora_name[:200]}`.", "lora_name")
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
