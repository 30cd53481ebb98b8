"""The routes of what the server stores: responses, files and batches."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from starlette.responses import StreamingResponse

from outlast.common import checks
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.server.http.bodies import BoundedJsonRoute, Json, response_of
from outlast.server.http.uploads import read_upload
from outlast.server.state import CallerOf, ServerOf, TenantOf
from outlast.stored.batches.api import BatchBody

router = APIRouter(route_class=BoundedJsonRoute)

Limit = Annotated[int, Query(ge=1, le=100)]
Order = Literal["asc", "desc"]


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, caller: CallerOf, server: ServerOf) -> Response:
    return response_of(await server.store.responses.create(caller, body))


@router.post("/v1/responses/{action}", include_in_schema=False)
async def refuse_other_action(action: str) -> Response:
    checks.unsupported(f"/v1/responses/{action[:100]}", "such route")


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str,
    tenant: TenantOf,
    server: ServerOf,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1)] = -1,
) -> Response:
    if stream:
        return response_of(await server.store.responses.stream(tenant, response_id, starting_after))
    return Json(await server.store.responses.retrieve(tenant, response_id))


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str, tenant: TenantOf, server: ServerOf, after: str = "", limit: Limit = 20, order: Order = "desc"
) -> Response:
    return Json(await server.store.responses.input_items(tenant, response_id, after, limit, descending=order == "desc"))


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(response_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.responses.cancel(tenant, response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.responses.delete(tenant, response_id))


@router.post("/v1/files")
async def upload_file(request: Request, tenant: TenantOf, server: ServerOf) -> Response:
    upload = await asyncio.to_thread(read_upload, request.headers["content-type"], await request.body())
    return Json(await server.store.files.create(tenant, *upload))


@router.get("/v1/files")
async def list_files(
    tenant: TenantOf,
    server: ServerOf,
    purpose: str | None = None,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Order = "desc",
) -> Response:
    return Json(await server.store.files.listed(tenant, purpose, after, limit, descending=order == "desc"))


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.files.retrieve(tenant, file_id))


@router.get("/v1/files/{file_id}/content")
async def download_file(file_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    size = (await server.store.files.retrieve(tenant, file_id))["bytes"]  # by which a client notices a broken download
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(server.store.files.content(tenant, file_id), 200, headers, "application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.files.delete(tenant, file_id))


@router.post("/v1/batches")
async def create_batch(body: BatchBody, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.batches.create(tenant, body))


@router.get("/v1/batches")
async def list_batches(tenant: TenantOf, server: ServerOf, after: str = "", limit: Limit = 20) -> Response:
    return Json(await server.store.batches.listed(tenant, after, limit))


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.batches.retrieve(tenant, batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, tenant: TenantOf, server: ServerOf) -> Response:
    return Json(await server.store.batches.cancel(tenant, batch_id))
