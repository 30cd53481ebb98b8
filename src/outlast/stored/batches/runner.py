"""Answers the rows of the server's batches, in the room that other requests leave."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.jobs.routes import Router
from outlast.protocols.errors import error_body
from outlast.protocols.schemas import read_json
from outlast.protocols.service import Caller, Hold
from outlast.stored.batches import records, rows
from outlast.stored.database import Database
from outlast.stored.tasks import Tasks, patiently

# A key's rows are one call with the least urgency, so any other request may take their slots.
_CALL, _PRIORITY = 2**62, 2**62
_BATCHES_AT_ONCE = 4  # of each key
_ROWS_BESIDE_OTHERS = 4  # each row in a step slows the other requests in it
_MAX_BYTES = 128 << 20


class Window:
    """The rows in flight, of all batches together. Batches take turns at it."""

    def __init__(self, max_rows: int, is_busy: Callable[[], bool]) -> None:
        self.max_rows, self._is_busy = max_rows, is_busy
        self._rows = self._bytes = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def enter(self, size: int) -> contextlib.ExitStack:
        """Returns a row's place, which is given back by closing it."""
        async with self._turn:
            while self._is_full():
                self._freed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):  # after which the others may have left
                        await self._freed.wait()
            self._rows, self._bytes = self._rows + 1, self._bytes + size
        place = contextlib.ExitStack()
        place.callback(self._leave, size)
        return place

    def _leave(self, size: int) -> None:
        self._rows, self._bytes = self._rows - 1, self._bytes - size
        self._freed.set()

    def _is_full(self) -> bool:
        most = min(self.max_rows, _ROWS_BESIDE_OTHERS) if self._is_busy() else self.max_rows
        return self._rows >= most or self._bytes > _MAX_BYTES


class Runner:
    def __init__(self, db: Database, hold: Hold, window: Window, max_row_bytes: int) -> None:
        self._db, self._router, self._window, self.tasks = db, Router(hold), window, Tasks()
        self._max_row_bytes = max_row_bytes
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_BATCHES_AT_ONCE))

    def resume(self, entry: str, owner: str, tenant: int) -> None:
        self.tasks.start(entry, self._run(entry, owner, tenant))

    async def _run(self, entry: str, owner: str, tenant: int) -> None:
        batch = await self._store(records.described, entry, owner)
        status, cause = "completed", None
        try:
            async with asyncio.timeout(batch["expires_at"] - time.time()), self._turns[owner]:
                await self._answer_all(entry, owner, tenant)
        except TimeoutError:
            status = "expired"
        except Exception as error:
            status, cause = "failed", error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        await self._store(records.end, entry, owner, status, cause)

    async def _answer_all(self, entry: str, owner: str, tenant: int) -> None:
        answered, next_row = await self._store(records.answered, entry, owner), 0
        begun = asyncio.Semaphore(self._window.max_rows)  # with the rows that wait outside the window

        def start(row: int, line: bytes, place: contextlib.ExitStack) -> None:
            task = running.create_task(self._answer(entry, owner, tenant, row, line, [place]))
            task.add_done_callback(lambda _: begun.release())
            task.add_done_callback(lambda _: place.close())  # if it was cancelled before it began

        async with asyncio.TaskGroup() as running:
            while block := await self._store(records.next_block, entry, next_row):
                for row, line in rows.numbered(block[1], block[0]):
                    if row not in answered:
                        await begun.acquire()
                        start(row, line, await self._window.enter(len(line)))
                next_row = block[0] + 1

    async def _answer(
        self, entry: str, owner: str, tenant: int, row: int, line: bytes, unused: list[contextlib.ExitStack]
    ) -> None:
        given, seed = read_json(line), rows.seed_of(entry, row)
        request, status = given["body"] | {"priority": _PRIORITY}, 200

        async def attempt() -> dict[str, Any]:
            """A row that waits for its model has no place meanwhile, or it would hold up every other batch."""
            with unused.pop() if unused else await self._window.enter(len(line)):
                return await self._router.reply(given["url"], request, seed, self._caller(tenant))

        try:
            body = await patiently(attempt)
        except Exception as error:
            body = {"error": error_body(error)["error"]}
            status = body["error"]["code"]
        reply = rows.reply_line(seed, given["custom_id"], status, body)
        await self._store(records.add_line, entry, owner, row, reply, body.get("usage"))

    def _caller(self, tenant: int) -> Caller:
        fetched = 0

        def on_fetched(size: int) -> None:
            nonlocal fetched
            if (fetched := fetched + size) > self._max_row_bytes:
                raise InvalidInputError(f"The row's images are larger than the limit of {self._max_row_bytes:,} bytes.")

        return Caller(tenant, on_fetched=on_fetched, call=_CALL, cache_owner=None)

    async def _store(self, operation: Callable[..., Any], *arguments: object) -> Any:
        return await patiently(lambda: self._db.run(operation, *arguments))
