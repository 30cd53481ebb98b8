"""The routes for embeddings, classes and scores."""

from fastapi import APIRouter, Response

from outlast.common import checks
from outlast.protocols.pooling import pairs, texts
from outlast.protocols.pooling.bodies import EmbeddingBody, InputBody, RerankBody, ScoreBody
from outlast.server.http.bodies import BoundedJsonRoute, response_of
from outlast.server.state import CallerOf, ServerOf

router = APIRouter(route_class=BoundedJsonRoute)


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "embed", caller)
    return response_of(await texts.embed(model, caller, body))


@router.post("/classify")
async def classify(body: InputBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "classify", caller)
    return response_of(await texts.classify(model, caller, body))


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "score", caller)
    return response_of(await pairs.score(model, caller, body))


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, caller: CallerOf, server: ServerOf) -> Response:
    model = await server.hold(body.model, "score", caller)
    return response_of(await pairs.rerank(model, caller, body))


@router.post("/pooling", include_in_schema=False)
async def refuse_pooling() -> Response:
    checks.unsupported("/pooling", "vectors for each token. /v1/embeddings and /classify give one for each text")
