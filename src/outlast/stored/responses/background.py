"""Runs background responses, and streams them. A run only writes steps, and a stream only reads stored ones."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from outlast.common.errors import OutlastError
from outlast.protocols.checkpoint import Checkpoint
from outlast.protocols.errors import StatusError, error_body
from outlast.protocols.generation import KEEP_ALIVE, KEEP_ALIVE_S, named_event
from outlast.protocols.openai import responses
from outlast.protocols.openai.responses import Json, ResponsesWriter, framed
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.protocols.service import Caller, Hold
from outlast.stored.database import Database
from outlast.stored.errors import DiskError, MissingError
from outlast.stored.responses import records
from outlast.stored.responses.steps import Recorder
from outlast.stored.tasks import Tasks, patiently

_PATIENCE_S = 600  # with a model that cannot serve
_UNWATCHED_STEP_S = 0.2  # between the commits of a response that nobody streams


@dataclass
class _Run:
    id: str
    owner: str
    tenant: int
    readers: set[asyncio.Event] = field(default_factory=set)
    trouble: DiskError | None = None  # why it cannot store its next step

    def wake_readers(self) -> None:
        for reader in self.readers:
            reader.set()


class Background:
    def __init__(self, db: Database, hold: Hold, open_requests: Counter[int]) -> None:
        self._db, self._hold, self._open_requests, self.tasks = db, hold, open_requests, Tasks()
        self._runs: dict[str, _Run] = {}

    async def start(self, caller: Caller, body: ResponsesBody, turn: records.Turn) -> Json:
        """Returns the queued response once it is stored. The run takes over all that the caller holds."""
        body, checkpoint = body.model_copy(update={"stream": True}), Checkpoint()
        writer = await responses.start(await self._hold(body.model, "generate", caller), caller, body, checkpoint)
        recorder = Recorder(writer, checkpoint.prompt_token_ids, [])
        fields, first = body.model_dump(exclude_none=True) | {"model": writer.generation.model}, recorder.first()
        stored = self._db.run(records.add_running, turn, fields, checkpoint, first)
        run, held = _Run(turn.id, turn.owner, caller.tenant), caller.cleanup.pop_all()

        async def first_attempt() -> None:
            with held:
                await asyncio.wait([stored])
                if not stored.exception():
                    await self._record(run, writer, recorder)

        self._launch(run, first_attempt).add_done_callback(lambda _: held.close())
        try:
            await asyncio.shield(stored)
        except asyncio.CancelledError:  # the client has left without the id, so nobody could read or delete it
            self.tasks.start(f"deleting {turn.id}", self.delete(turn.id, turn.owner))
            raise
        return dict(first.events[0]["response"])

    def resume(self, entry: str, owner: str, tenant: int) -> None:
        self._launch(_Run(entry, owner, tenant))

    async def delete(self, entry: str, owner: str) -> None:
        """Deletes any stored response, and stops it if it runs."""
        await self._db.run(records.expire, entry, owner)
        self.tasks.cancel(entry)
        await self._db.erase(entry)
        await self._db.scrub()

    async def follow(self, entry: str, owner: str, after: int) -> AsyncIterator[bytes]:
        """Yields the events beyond a sequence number. An error ends the stream, and takes no number."""
        run, changed = self._runs.get(entry) or _Run(entry, owner, 0), asyncio.Event()
        step: int | None = 0
        run.readers.add(changed)
        try:
            while step is not None:
                changed.clear()
                events, step = await self._db.run(records.events, entry, owner, step, after)
                yield b"".join(map(framed, events)) or KEEP_ALIVE
                after = events[-1]["sequence_number"] if events else after
                if step is not None:
                    await self._wait(run, changed)
        except OutlastError as error:
            fields = error_body(error)["error"]
            yield named_event("error", error=fields, code="server_error", message=fields["message"], param=None)
        finally:
            run.readers.remove(changed)

    async def _wait(self, run: _Run, changed: asyncio.Event) -> None:
        if self.tasks.is_stopped:
            advice = " The next one goes on with this response: ask it with starting_after." * self._db.is_durable
            raise StatusError(503, f"The server is shutting down.{advice}")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_S):
                await changed.wait()
        if run.trouble and not changed.is_set():
            raise StatusError(507, f"{run.trouble} The response waits: ask again with starting_after.")

    def _launch(self, run: _Run, first_attempt: Callable[[], Awaitable[None]] | None = None) -> asyncio.Task[None]:
        self._runs[run.id] = run
        task = self.tasks.start(run.id, self._run(run, [first_attempt] if first_attempt else []))
        task.add_done_callback(lambda _: self._runs.pop(run.id).wake_readers())
        return task

    async def _run(self, run: _Run, untried: list[Callable[[], Awaitable[None]]]) -> None:
        """After a passing failure it goes on from what is stored, as the next server would."""
        try:
            await patiently(lambda: untried.pop()() if untried else self._resume(run), _PATIENCE_S)
        except MissingError:
            raise
        except Exception as error:
            await patiently(functools.partial(self._db.run, records.stop, run.id, run.owner, error))

    async def _resume(self, run: _Run) -> None:
        fields, checkpoint, steps = await self._db.run(records.unfinished, run.id, run.owner)
        body = ResponsesBody.model_validate(fields)
        caller = Caller(run.tenant, run.id.removeprefix("resp_"), cache_owner=run.id)
        with caller.cleanup:
            self._open_requests[run.tenant] += 1  # as admission did for the first attempt
            caller.cleanup.callback(self._open_requests.subtract, [run.tenant])
            writer = await responses.start(await self._hold(body.model, "generate", caller), caller, body, checkpoint)
            writer.generation.created = steps[0].events[0]["response"]["created_at"]
            recorder = await asyncio.to_thread(Recorder, writer, checkpoint.prompt_token_ids, steps)
            del steps
            await self._record(run, writer, recorder)

    async def _record(self, run: _Run, writer: ResponsesWriter, recorder: Recorder) -> None:
        """The engine runs on while a step is committed, so a slow disk only makes the steps larger."""
        [stream] = writer.generation.streams
        while not stream.ended:
            if not (step := recorder.next(await stream.next())):
                continue
            try:
                if stream.ended:
                    await self._db.run(records.finish, run.id, run.owner, step)
                else:
                    await self._db.run(records.add_step, run.id, run.owner, recorder.count - 1, step)
            except DiskError as error:
                run.trouble = error
                raise
            run.trouble = None
            run.wake_readers()
            if not (run.readers or stream.request.done):
                await asyncio.sleep(_UNWATCHED_STEP_S)
