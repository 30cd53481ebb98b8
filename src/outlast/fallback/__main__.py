"""A subprocess that reads a `ModelCode`, and writes its `Trace` or the reason why the model is refused."""

import os
import sys

import msgspec

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.fallback import ModelCode, Trace
from outlast.fallback.tracing import trace

if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # a model's code may print
        try:
            answer: Trace | str = trace(msgspec.json.decode(sys.stdin.buffer.read(), type=ModelCode))
        except InvalidInputError as refusal:
            answer = str(refusal)
        reply.write(msgspec.json.encode(answer))
    os._exit(0)  # unloading PyTorch takes a second
