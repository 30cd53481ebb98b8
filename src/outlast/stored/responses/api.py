"""The routes under /v1/responses."""

import dataclasses
from collections.abc import AsyncIterator, Iterable, Sequence

import msgspec

from outlast.common import checks
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.logs import warn_once
from outlast.protocols.generation import Piece, ResponseBody
from outlast.protocols.openai import responses
from outlast.protocols.openai.responses import Json, ResponsesWriter, framed
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.protocols.service import Caller, Hold
from outlast.stored.database import Database
from outlast.stored.pages import page_of
from outlast.stored.responses import conversation, records
from outlast.stored.responses.background import Background
from outlast.stored.tables import new_id


class Responses:
    """`owners` are by tenant. A stored conversation may be as large as a request that holds it could be."""

    def __init__(
        self, db: Database, hold: Hold, background: Background, owners: Sequence[str], max_body_bytes: int
    ) -> None:
        self._db, self._hold, self._owners, self._max_bytes = db, hold, owners, max_body_bytes
        self.background = background

    async def create(self, caller: Caller, body: ResponsesBody) -> ResponseBody:
        if body.background and body.store is False:
            raise InvalidInputError("A background response must be stored: leave store out, or set it.", "store")
        body, turn = await self._with_history(body, self._owners[caller.tenant])
        if body.store:
            caller.request_id = turn.id.removeprefix("resp_")  # an id of the client's own could be guessed
            caller.cache_owner = turn.id
        if body.background:
            queued = await self.background.start(caller, body, turn)
            return self.background.follow(turn.id, turn.owner, -1) if body.stream else msgspec.json.encode(queued)
        writer = await responses.start(await self._hold(body.model, "generate", caller), caller, body)
        if not body.store:
            return await writer.generation.respond(writer, stream=body.stream)
        reply = await writer.generation.respond(held := _HeldEnding(writer), stream=body.stream)
        if not isinstance(reply, bytes):
            return self._stream_and_keep(reply, held, turn)
        is_kept = await self._keep(turn, reply)
        return reply if is_kept else msgspec.json.encode(msgspec.json.decode(reply) | {"store": False})

    async def retrieve(self, tenant: int, entry: str) -> Json:
        return await self._db.run(records.response, entry, self._owners[tenant])

    async def stream(self, tenant: int, entry: str, starting_after: int) -> AsyncIterator[bytes]:
        await self._db.run(records.check_streamable, entry, self._owners[tenant])
        return self.background.follow(entry, self._owners[tenant], starting_after)

    async def input_items(self, tenant: int, entry: str, after: str | None, limit: int, *, descending: bool) -> Json:
        items = await self._db.run(conversation.input_items, entry, self._owners[tenant], self._max_bytes)
        items = items[::-1] if descending else items
        if after and after not in (ids := [item["id"] for item in items]):
            checks.refuse("after", "the id of one of the input items", after)
        return page_of(items[ids.index(after) + 1 :] if after else items, limit)

    async def cancel(self, tenant: int, entry: str) -> Json:
        response = await self._db.run(records.stop, entry, self._owners[tenant], None)
        self.background.tasks.cancel(entry)
        return response

    async def delete(self, tenant: int, entry: str) -> Json:
        await self.background.delete(entry, self._owners[tenant])
        return {"id": entry, "object": "response", "deleted": True}

    async def _with_history(self, body: ResponsesBody, owner: str) -> tuple[ResponsesBody, records.Turn]:
        """Returns a body whose input is the whole conversation."""
        own, ids, earlier = body.items(), list[str](), list[Json]()
        if any(map(conversation.is_reference, own)):
            own = await self._db.run(conversation.resolved, own, owner, self._max_bytes)
        if body.previous_response_id:
            ids, earlier = await self._db.run(conversation.history, body.previous_response_id, owner, self._max_bytes)
        whole = body.model_copy(update={"input": earlier + own or body.input, "store": body.store is not False})
        return whole, records.Turn(f"resp_{new_id()}", owner, own, ids)

    async def _stream_and_keep(
        self, stream: AsyncIterator[bytes], held: "_HeldEnding", turn: records.Turn
    ) -> AsyncIterator[bytes]:
        async for part in stream:
            if part:
                yield part
        response = held.ending[-1]["response"]
        response["store"] = await self._keep(turn, msgspec.json.encode(response))
        yield b"".join(map(framed, held.ending))

    async def _keep(self, turn: records.Turn, response: bytes) -> bool:
        """Most clients never ask for a response again, so they get their answer even if it cannot be stored."""
        try:
            await self._db.run(records.add_finished, turn, response)
        except OutlastError as error:
            warn_once(f"Some responses are answered with store: false. {error}")
            return False
        return True


@dataclasses.dataclass
class _HeldEnding:
    """A writer that holds its last events back, since they say whether the response is stored."""

    writer: ResponsesWriter
    ending: list[Json] = dataclasses.field(default_factory=list)

    def whole(self, pieces: list[Piece]) -> Json:
        return self.writer.whole(pieces)

    def events(self, piece: Piece) -> Iterable[bytes]:
        return self.writer.events(piece)

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]:
        self.ending += self.writer.ending(error)
        return ()
