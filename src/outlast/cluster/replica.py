"""The Ray Serve deployment: an engine that computes single sequences for the server's engine."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec
import ray

from outlast.cluster.loopback import keep_serve_on_loopback
from outlast.cluster.plan import Plan
from outlast.common.errors import EngineDeadError, InvalidInputError
from outlast.common.ipc.messages import Add, Update
from outlast.engine.remote import RemoteSequence
from outlast.engine.stats import EngineStats

# A message through Ray costs far more than a token, so a busy replica sends several tokens in each.
_PAUSE_PER_STREAM_S, _LONGEST_PAUSE_S = 0.004, 0.25


class Report(NamedTuple):
    replica: str
    cache_tokens: int
    max_sequences: int
    stats: EngineStats
    weights_digest: bytes = b""


class Replica:
    def __init__(self, plan: Plan) -> None:
        if ray.util.get_node_ip_address() == "127.0.0.1":
            keep_serve_on_loopback()
        self._engine, self._name, self._streams = plan.start_engine(), uuid.uuid4().hex, 0

    def check_health(self) -> None:
        """Raises if the engine is dead, so that Ray Serve replaces the replica. A worker restart does not count."""
        if error := self._engine.error:
            raise error

    async def report(self) -> Report:
        executor, stats = self._engine.executor, self._engine.stats()
        return Report(self._name, executor.cache_tokens, executor.max_sequences, stats, executor.weights_digest)

    async def run(self, prefix_keys: list[int], encoded_add: bytes, weights_digest: bytes) -> AsyncIterator[bytes]:
        """Runs one sequence and yields its updates, encoded. Raises if the sequence should try another replica."""
        add = msgspec.msgpack.decode(encoded_add, type=Add)
        if weights_digest != self._engine.executor.weights_digest:
            changed = "The model's weights have changed since the server started, and a replica has loaded the new ones"
            yield _failure(add, EngineDeadError(f"{changed}: start the server again."))
            return
        remote = RemoteSequence(add, self._engine.tokenizer)
        self._streams += 1
        try:
            with contextlib.closing(self._engine.submit(remote.request, new_search=lambda _: remote)) as stream:
                request = stream.request
                while updates := await remote.next_updates(request):
                    yield msgspec.msgpack.encode(updates)
                    if not request.done:
                        await asyncio.sleep(min(_PAUSE_PER_STREAM_S * (self._streams - 1), _LONGEST_PAUSE_S))
        finally:
            self._streams -= 1
        if isinstance(error := request.error, EngineDeadError):
            raise error
        if error:
            yield _failure(add, error)


def _failure(add: Add, error: Exception) -> bytes:
    update = Update(add.sequence_id, error=str(error), input_at_fault=isinstance(error, InvalidInputError))
    return msgspec.msgpack.encode([update])
