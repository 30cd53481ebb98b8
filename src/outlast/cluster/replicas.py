"""The `Executor` of a server with replicas. The journal stays here, so a replica is as disposable as a worker."""

import asyncio
import contextlib
import functools
import select
import threading
import time
from collections import Counter
from concurrent.futures import Future
from typing import Any

import msgspec
from ray.exceptions import ActorDiedError

from outlast.cluster.replica import Report
from outlast.cluster.router import prefix_keys
from outlast.common.errors import EngineDeadError, EngineGenerateError
from outlast.common.ipc.messages import Add, Update
from outlast.common.logs import logger
from outlast.engine.executors.base import Post
from outlast.engine.journal import Journal, most_sent
from outlast.engine.stats import StatsCollector
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.settings import Settings

_UPDATES = msgspec.msgpack.Decoder(list[Update])
_REPORT_INTERVAL_S, _REPORT_TIMEOUT_S = 1.0, 5.0
_SHORTEST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 2.0
_PATIENCE_S = 60.0  # with no word from any replica, before health says so
_GIVE_UP_S = 900.0  # likewise, before requests fail: new replicas may have to download the model
_MOST_LOST = 5  # replicas that may die under a sequence between two of its tokens
_TOTALS = ("computed_prompt_tokens", "drafts", "drafted_tokens", "accepted_tokens", "preemptions")


class Replicas:
    has_served = True

    def __init__(
        self, handle: Any, reports: list[Report], settings: Settings, collector: StatsCollector, post: Post
    ) -> None:
        """`handle` is Ray Serve's, and `reports` has one from each replica."""
        self.max_sequences = sum(report.max_sequences for report in reports)
        self.cache_tokens = min(report.cache_tokens for report in reports)
        self.weights_digest = reports[0].weights_digest
        max_sent = sum(most_sent(report.max_sequences) for report in reports)
        self.journal = Journal(max_sent=max_sent, budget_bytes=settings.journal_bytes)
        self.grammars: Grammars | None = None  # a replica has its own
        self._handle, self._run = handle, handle.options(method_name="run", stream=True)
        self._collector, self._post, self._count = collector, post, len(reports)
        self._reports = {report.replica: report for report in reports}  # the last of each that ever lived
        self._followed: dict[int, Future[None]] = {}
        self._heard_at = self._quiet_until = time.monotonic()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="outlast-replicas", daemon=True)
        self._thread.start()

    @property
    def error(self) -> Exception | None:
        silence_s = time.monotonic() - self._heard_at
        return EngineDeadError(f"No replica has answered for {silence_s:.0f} s.") if silence_s > _PATIENCE_S else None

    def watch(self, poller: "select.poll") -> None:
        """Its news comes as posts."""

    def receive(self) -> None:
        if time.monotonic() - self._heard_at > _GIVE_UP_S and (error := self.error):
            self.journal.fail_all(error)

    def send(self) -> None:
        for command in self.journal.take_commands():
            if isinstance(command, Add):
                following = asyncio.run_coroutine_threadsafe(self._follow(command), self._loop)
                self._followed[command.sequence_id] = following
            elif aborted := self._followed.pop(command.sequence_id, None):
                aborted.cancel()

    def recover(self, error: BaseException) -> None:
        self.journal.fail_all(EngineGenerateError.caused_by(error, "The request could not be routed"))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout=10)

    def disown(self) -> None:
        """It holds nothing that keeps a replica alive."""

    def _apply(self, sequence_id: int, updates: list[Update]) -> None:
        now = time.time()
        for update in updates:
            update.sequence_id = sequence_id
            if request := self.journal.apply(update):
                self._collector.on_update(request, update, now, now)
            if _is_last(update):
                self._followed.pop(sequence_id, None)

    def _add_up(self, living: list[Report]) -> None:
        self._reports |= {report.replica: report for report in living}
        self.cache_tokens = min((report.cache_tokens for report in living), default=self.cache_tokens)
        stats, all_stats = self._collector.stats, [report.stats for report in self._reports.values()]
        stats.running = sum(report.stats.running for report in living)
        stats.deferred = sum(report.stats.deferred for report in living)
        stats.kv_cache_usage = sum(report.stats.kv_cache_usage for report in living) / max(len(living), 1)
        for name in _TOTALS:
            setattr(stats, name, sum(getattr(each, name) for each in all_stats))
        stats.step_seconds = dict(sum((Counter(each.step_seconds) for each in all_stats), Counter()))
        stats.restarts = {cause: sum(each.restarts[cause] for each in all_stats) for cause in all_stats[0].restarts}
        stats.restarts["replica_lost"] = len(self._reports) - self._count

    # Its own thread.

    def _run_loop(self) -> None:
        async def report_until_closed() -> None:
            reporting = asyncio.create_task(self._gather_reports())
            await self._closing.wait()
            reporting.cancel()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which cancels what is left
            runner.run(report_until_closed())

    async def _gather_reports(self) -> None:
        while True:
            living = []
            with contextlib.suppress(Exception):  # there is no replica just now, or one is frozen
                asking = self._handle.broadcast("report")
                answers = await asking.results_async(timeout_s=_REPORT_TIMEOUT_S, return_exceptions=True)
                living = [answer for answer in answers if isinstance(answer, Report)]
                self._heard_at = time.monotonic() if living else self._heard_at
            self._post(functools.partial(self._add_up, living))
            await asyncio.sleep(_REPORT_INTERVAL_S)

    async def _follow(self, add: Add) -> None:
        """Keeps `add` up to date, so that it is all that the next replica needs."""
        backoff_s, lost = 0.0, set[str]()
        while True:
            response = None
            try:
                response = self._run.remote(prefix_keys(add), msgspec.msgpack.encode(add), self.weights_digest)
                async for encoded in response:
                    updates, backoff_s, self._heard_at = _UPDATES.decode(encoded), 0.0, time.monotonic()
                    if any(update.token_ids for update in updates):
                        lost.clear()
                    for update in updates:
                        add.token_ids += update.token_ids
                        add.scored += len(update.prompt_scores)
                    self._post(functools.partial(self._apply, add.sequence_id, updates))
                    if _is_last(updates[-1]):
                        return
            except asyncio.CancelledError:
                if response:
                    response.cancel()
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            except Exception as error:
                if isinstance(error, ActorDiedError):
                    lost.add(str(error.actor_id))
                if len(lost) >= _MOST_LOST:
                    failure = Update(
                        0, error=f"{len(lost)} replicas died in turn under this request: {last_line(error)}"
                    )
                    self._post(functools.partial(self._apply, add.sequence_id, [failure]))
                    return
                if time.monotonic() > self._quiet_until:  # each of its sequences gets the same error
                    self._quiet_until = time.monotonic() + _REPORT_TIMEOUT_S
                    logger.warning("A replica is lost, and its sequences go on elsewhere: %s", last_line(error))
            await asyncio.sleep(backoff_s)
            backoff_s = min(max(2 * backoff_s, _SHORTEST_BACKOFF_S), _LONGEST_BACKOFF_S)


def _is_last(update: Update) -> bool:
    return update.finished or update.error is not None


def last_line(error: BaseException | str) -> str:
    """Ray puts a remote traceback in the message."""
    return (str(error).strip() or repr(error)).splitlines()[-1]
