"""POST /score and /rerank, which give a score for each pair of a query and a document."""

import asyncio
from typing import Any

from outlast.common import checks
from outlast.common.logs import warn_once
from outlast.protocols.pooling.bodies import PairFields, RerankBody, ScoreBody
from outlast.protocols.pooling.call import PoolingCall
from outlast.protocols.service import Caller, Service


async def score(service: Service, caller: Caller, body: ScoreBody) -> bytes:
    call = PoolingCall(service, caller, body, "score-")
    scores = await _scores(service, call, body, text_1=body.text_1, text_2=body.text_2)
    return await call.listing(lambda: [{"index": at, "object": "score", "score": s} for at, s in enumerate(scores)])


async def rerank(service: Service, caller: Caller, body: RerankBody) -> bytes:
    call, top_n = PoolingCall(service, caller, body, "rerank-"), checks.integer("top_n", body.top_n or 0, 0)
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else checks.text("documents", each.get("text")) for each in given]
    if any(isinstance(each, dict) and len(each) > 1 for each in given):
        warn_once("Only a document's text is ranked, and its other fields are ignored.")
    if (body.model_extra or {}).get("rank_fields") not in (None, ["text"]):
        checks.unsupported("rank_fields", "way to rank other fields than a document's text")
    scores = await _scores(service, call, body, query=body.query, documents=texts)
    results: list[dict[str, Any]] = []
    for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: top_n or None]:
        document = {} if body.return_documents is False else {"document": {"text": texts[index], "multi_modal": None}}
        results.append({"index": index, **document, "relevance_score": scores[index]})
    return call.reply({"results": results})


async def _scores(service: Service, call: PoolingCall, body: PairFields, **sides: str | list[str]) -> list[float]:
    """`sides` has the queries and then the documents, each under its field's name."""
    (first, queries), (second, documents) = ((name, call.prompts(name, given)) for name, given in sides.items())
    instruction = {} if body.instruction is None else {"instruction": body.instruction}
    scoring = await asyncio.to_thread(
        call.processor.prepare_scores,
        queries,
        documents,
        call.params,
        template=service.options.chat_template,
        template_kwargs=instruction | (body.chat_template_kwargs or {}),
        fields=(first, second),
        max_tokens=(body.max_tokens_per_query, body.max_tokens_per_doc),
    )
    return [float(each.outputs.data[0]) for each in scoring.scores(await call.run(scoring.requests))]
