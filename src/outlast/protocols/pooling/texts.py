"""POST /v1/embeddings and /classify, which give a result for each text."""

from typing import Any

import numpy as np

from outlast.frontend.pooling.outputs import PoolingRequestOutput
from outlast.protocols.pooling.bodies import EmbeddingBody, InputBody
from outlast.protocols.pooling.call import PoolingCall
from outlast.protocols.service import Caller, Service


async def embed(service: Service, caller: Caller, body: EmbeddingBody) -> bytes:
    call = PoolingCall(service, caller, body, "embd-")
    outputs = await call.pool("embed", "input", body.input)
    dtype = np.dtype(body.embed_dtype or "float32").newbyteorder(body.endianness or "native")

    def item(index: int, output: PoolingRequestOutput) -> dict[str, Any]:
        vector = output.outputs.data
        encoded = vector.astype(dtype).tobytes() if body.encoding_format == "base64" else vector.tolist()
        return {"index": index, "object": "embedding", "embedding": encoded}  # msgspec writes bytes as base64

    return await call.listing(lambda: [item(*each) for each in enumerate(outputs)])


async def classify(service: Service, caller: Caller, body: InputBody) -> bytes:
    call = PoolingCall(service, caller, body, "classify-")
    outputs, pooling = await call.pool("classify", "input", body.input), service.engine.settings.pooling
    assert pooling

    def item(index: int, output: PoolingRequestOutput) -> dict[str, Any]:
        probs = output.outputs.data
        label = pooling.labels[probs.argmax()]
        return {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(probs)}

    return await call.listing(lambda: [item(*each) for each in enumerate(outputs)])
