"""Builds the FastAPI app from the routes and the middleware."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import outlast
from outlast.common.errors import OutlastError
from outlast.server import ollama, page, pooling, routes, stored
from outlast.server.http.admission import Admission
from outlast.server.http.bodies import error_response
from outlast.server.http.cross_site import RefuseOtherSites
from outlast.server.http.guards import RequestIds, RequireKey, RootPath
from outlast.server.ops import adapters, info, metrics
from outlast.server.state import ServerState


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


def create_app(server: ServerState) -> FastAPI:
    options = server.options
    app = FastAPI(
        title="Outlast",
        version=outlast.__version__,
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
        lifespan=lambda _: server.store.running(),
    )
    app.state.server, app.state.metrics = server, metrics.Metrics(server)
    for module in (info, metrics, routes, stored, pooling, ollama, adapters):
        app.include_router(module.router)
    if not options.disable_page:
        app.include_router(page.router)
    for kind in (OutlastError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _on_error)

    # The middleware added last sees a request first.
    app.add_middleware(Admission, server=server, on_full=app.state.metrics.on_rejection)
    app.add_middleware(RefuseOtherSites, options=options)
    if options.api_key:
        app.add_middleware(RequireKey, keys=options.api_key)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"] if options.allowed_methods is None else options.allowed_methods,
            allow_headers=["*"] if options.allowed_headers is None else options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )
    if options.enable_request_id_headers:
        app.add_middleware(RequestIds)
    if options.root_path:
        app.add_middleware(RootPath, prefix=options.root_path)
    return app
