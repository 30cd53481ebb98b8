"""The `Executor` of a server with replicas. The journal stays here, so a replica is as disposable as a worker."""

import asyncio
import contextlib
import functools
import select
import threading
import time
from collections import Counter
from concurrent.futures import Future
from itertools import zip_longest
from typing import Any

import msgspec
from ray.exceptions import ActorDiedError

from outlast.cluster.replica import Report
from outlast.cluster.router import prefix_keys
from outlast.common.errors import EngineDeadError, EngineGenerateError
from outlast.common.ipc.messages import Add, Update
from outlast.common.logs import logger
from outlast.engine.executors.base import Post
from outlast.engine.journal import Journal, max_sent_sequences
from outlast.engine.stats import StatsCollector
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.settings import Settings

_UPDATES = msgspec.msgpack.Decoder(list[Update])
_REPORT_INTERVAL_S, _REPORT_TIMEOUT_S = 1.0, 5.0
_SHORTEST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 2.0
_UNHEALTHY_S = 60.0  # with no message from any replica, before health checks fail
_GIVE_UP_S = 900.0  # likewise, before requests fail: new replicas may have to download the model
_MAX_DEATHS = 5  # replicas that may die under a sequence between two of its tokens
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
        max_sent = sum(max_sent_sequences(report.max_sequences) for report in reports)
        self.journal = Journal(max_sent=max_sent, budget_bytes=settings.journal_bytes)
        self.grammars: Grammars | None = None  # a replica has its own
        self._handle, self._run = handle, handle.options(method_name="run", stream=True)
        self._collector, self._post, self._count = collector, post, len(reports)
        self._reports = {report.replica: report for report in reports}  # the latest from each replica, even dead ones
        self._running: dict[int, Future[None]] = {}
        self._last_seen = self._quiet_until = time.monotonic()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="outlast-replicas", daemon=True)
        self._thread.start()

    @property
    def error(self) -> Exception | None:
        silence_s = time.monotonic() - self._last_seen
        return EngineDeadError(f"No replica has answered for {silence_s:.0f} s.") if silence_s > _UNHEALTHY_S else None

    def watch(self, poller: "select.poll") -> None:
        """Registers nothing, since updates arrive through `post`."""

    def receive(self) -> None:
        if time.monotonic() - self._last_seen > _GIVE_UP_S and (error := self.error):
            self.journal.fail_all(error)

    def send(self) -> None:
        for command in self.journal.take_commands():
            if isinstance(command, Add):
                running = asyncio.run_coroutine_threadsafe(self._run_sequence(command), self._loop)
                self._running[command.sequence_id] = running
            elif aborted := self._running.pop(command.sequence_id, None):
                aborted.cancel()

    def recover(self, error: BaseException) -> None:
        self.journal.fail_all(EngineGenerateError.caused_by(error, "The request could not be routed"))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout=10)

    def disown(self) -> None:
        """Does nothing, since a forked child holds nothing that keeps a replica alive."""

    def _apply(self, sequence_id: int, updates: list[Update]) -> None:
        now = time.time()
        for update in updates:
            update.sequence_id = sequence_id
            if request := self.journal.apply(update):
                self._collector.on_update(request, update, now, now)
            if _is_last(update):
                self._running.pop(sequence_id, None)

    def _merge_reports(self, alive: list[Report]) -> None:
        self._reports |= {report.replica: report for report in alive}
        self.cache_tokens = min((report.cache_tokens for report in alive), default=self.cache_tokens)
        stats, all_stats = self._collector.stats, [report.stats for report in self._reports.values()]
        stats.running = sum(report.stats.running for report in alive)
        stats.deferred = sum(report.stats.deferred for report in alive)
        stats.kv_cache_usage = sum(report.stats.kv_cache_usage for report in alive) / max(len(alive), 1)
        for name in _TOTALS:
            setattr(stats, name, sum(getattr(each, name) for each in all_stats))
        by_position = zip_longest(*(each.accepted_by_position for each in all_stats), fillvalue=0)
        stats.accepted_by_position = tuple(map(sum, by_position))
        stats.step_seconds = dict(sum((Counter(each.step_seconds) for each in all_stats), Counter()))
        stats.restarts = {cause: sum(each.restarts[cause] for each in all_stats) for cause in all_stats[0].restarts}
        stats.restarts["replica_lost"] = len(self._reports) - self._count

    # The methods below run on the event loop's thread.

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # cancels the remaining tasks on exit
            self._reporting = self._loop.create_task(self._gather_reports())  # the loop holds tasks only weakly
            runner.run(self._closing.wait())

    async def _gather_reports(self) -> None:
        while True:
            alive = []
            with contextlib.suppress(Exception):  # there is no replica just now, or one is frozen
                asking = self._handle.broadcast("report")
                answers = await asking.results_async(timeout_s=_REPORT_TIMEOUT_S, return_exceptions=True)
                alive = [answer for answer in answers if isinstance(answer, Report)]
                self._last_seen = time.monotonic() if alive else self._last_seen
            self._post(functools.partial(self._merge_reports, alive))
            await asyncio.sleep(_REPORT_INTERVAL_S)

    async def _run_sequence(self, add: Add) -> None:
        """Runs a sequence, failing over between replicas. `add` is kept current, so any replica can resume from it."""
        backoff_s, lost = 0.0, set[str]()
        while True:
            response = None
            try:
                response = self._run.remote(prefix_keys(add), msgspec.msgpack.encode(add), self.weights_digest)
                async for encoded in response:
                    updates, backoff_s, self._last_seen = _UPDATES.decode(encoded), 0.0, time.monotonic()
                    if any(update.token_ids or update.pooled for update in updates):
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
                if len(lost) >= _MAX_DEATHS:
                    message = f"{len(lost)} replicas died in turn under this request: {last_line(error)}"
                    self._post(functools.partial(self._apply, add.sequence_id, [Update(0, error=message)]))
                    return
                if time.monotonic() > self._quiet_until:  # or every sequence of the replica would log this
                    self._quiet_until = time.monotonic() + _REPORT_TIMEOUT_S
                    logger.warning("A replica is lost, and its sequences resume elsewhere: %s", last_line(error))
            await asyncio.sleep(backoff_s)
            backoff_s = min(max(2 * backoff_s, _SHORTEST_BACKOFF_S), _LONGEST_BACKOFF_S)


def _is_last(update: Update) -> bool:
    return update.finished or update.error is not None


def last_line(error: BaseException | str) -> str:
    """Returns the last line of an error's message, which Ray fills with a remote traceback."""
    return (str(error).strip() or repr(error)).splitlines()[-1]
