"""POST /api/embed, and the older /api/embeddings."""

import asyncio
from typing import Any

import msgspec

from outlast.frontend.pooling.outputs import PoolingRequestOutput
from outlast.protocols.ollama.bodies import EmbedBody, OlderEmbedBody, RunBody
from outlast.protocols.ollama.replies import Stopwatch
from outlast.protocols.ollama.translation import account_for_options
from outlast.protocols.pooling.bodies import EmbeddingBody
from outlast.protocols.pooling.call import PoolingCall
from outlast.protocols.service import Caller, Service


async def create(service: Service, caller: Caller, body: EmbedBody, stopwatch: Stopwatch) -> bytes:
    """Ollama's vectors have unit length, whether or not the model normalizes them."""
    pooling = service.engine.settings.pooling
    dimensions = None if pooling and (body.dimensions or 0) >= pooling.size else body.dimensions or None
    outputs = await _embed(service, caller, body, "input", normalize=True, dimensions=dimensions)
    reply = {
        "model": body.model or service.names[0],
        **stopwatch.durations(),
        "prompt_eval_count": sum(len(output.prompt_token_ids) for output in outputs),
    }
    return await asyncio.to_thread(
        lambda: msgspec.json.encode(reply | {"embeddings": [output.outputs.data.tolist() for output in outputs]})
    )


async def create_one(service: Service, caller: Caller, body: OlderEmbedBody) -> bytes:
    """This route's vector is not normalized."""
    outputs = await _embed(service, caller, body, "prompt", normalize=False)
    return msgspec.json.encode({"embedding": outputs[0].outputs.data.tolist() if outputs else []})


async def _embed(service: Service, caller: Caller, body: RunBody, field: str, **own: Any) -> list[PoolingRequestOutput]:
    account_for_options(body.options)
    if not (texts := getattr(body, field)):  # such a request only loads the model
        return []
    cut = None if body.truncate is False else -1
    call = PoolingCall(service, caller, EmbeddingBody(model=body.model, truncate_prompt_tokens=cut, **own), "embed-")
    return await call.pool("embed", field, texts)
