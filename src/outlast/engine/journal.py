"""Every open request and its tokens so far: all that it takes to go on with another worker.

No I/O, no clock and no threads. A request moves backlog -> preparing -> open, and each branch of an open
request moves unsent -> sent, and back when a worker is lost.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from outlast.common.errors import EngineGenerateError, InvalidInputError
from outlast.common.fair_queue import FairQueue
from outlast.common.messages import Abort, Add, Commands, Update
from outlast.common.progress import Span
from outlast.engine.request import Branch, Job, Request

_BYTES_PER_PROMPT_TOKEN = 48  # a list of Python integers here, an array in the worker
_BYTES_PER_LOGPROB = 400


@dataclass(eq=False, slots=True)
class _Entry:
    request: Request
    job: Job
    branch: Branch
    died_at: int = 0  # the end of the span that was in hand when a worker last died
    lone_deaths: int = 0

    @property
    def length(self) -> int:
        return len(self.job.prompt_token_ids) + len(self.branch.token_ids)


@dataclass(slots=True)
class _Admission:
    cost_bytes: int
    sequence_ids: set[int] = field(default_factory=set)


class Journal:
    def __init__(self, *, max_sent: int, budget_bytes: int) -> None:
        self._max_sent, self._budget_bytes = max_sent, budget_bytes
        self._by_name: dict[str, dict[Request, None]] = {}  # callers may reuse an id
        self._backlog: FairQueue[Request] = FairQueue()
        self._admitted: dict[Request, _Admission] = {}
        self._admitted_bytes = 0
        self._preparing: set[Request] = set()
        self._unsent: OrderedDict[int, _Entry] = OrderedDict()
        self._sent: dict[int, _Entry] = {}
        self._sequence_ids = itertools.count(1)
        self._aborts: list[Abort] = []
        self._changed: dict[Request, None] = {}

    @property
    def worker_has_work(self) -> bool:
        return bool(self._sent)

    @property
    def unfinished(self) -> int:
        """Sequences, with one for each request that has none yet."""
        return len(self._backlog) + len(self._preparing) + len(self._unsent) + len(self._sent)

    @property
    def longest_sequence(self) -> int:
        return max((entry.length for entry in (*self._sent.values(), *self._unsent.values())), default=0)

    def submit(self, request: Request) -> None:
        self._by_name.setdefault(request.request_id, {})[request] = None
        self._backlog.push(request, request.priority)

    def next_to_prepare(self) -> Request | None:
        """Stays a little ahead of the worker, within the budget. A request past the whole budget runs alone."""
        if not self._backlog or self.unfinished - len(self._backlog) >= self._max_sent:
            return None
        cost = _cost_bytes(self._backlog.peek())
        if self._admitted and self._admitted_bytes + cost > self._budget_bytes:
            return None
        request = self._backlog.pop()
        self._admitted[request] = _Admission(cost)
        self._admitted_bytes += cost
        self._preparing.add(request)
        return request

    def open(self, request: Request, job: Job) -> None:
        if not request.done:
            self._preparing.remove(request)
            request.job = job
            self._start_round(request, job)

    def abort(self, request: Request) -> None:
        if request.job and not request.done:
            request.job.search.abort()
        self._close(request)

    def abort_named(self, request_id: str) -> None:
        for request in list(self._by_name.get(request_id, ())):
            self.abort(request)

    def fail(self, request: Request, error: Exception) -> None:
        if not request.done:
            request.error = error
            self._close(request)

    def fail_all(self, error: Exception) -> None:
        for request in [request for requests in self._by_name.values() for request in requests]:
            self.fail(request, error)

    def take_changed(self) -> Iterable[Request]:
        """The requests that have news for their readers."""
        changed, self._changed = self._changed, {}
        return changed

    def take_commands(self) -> Commands:
        """For a worker that is ready."""
        commands: Commands = [*self._aborts]
        self._aborts.clear()
        while self._unsent and len(self._sent) < self._max_sent:
            sequence_id, entry = self._unsent.popitem(last=False)
            self._sent[sequence_id] = entry
            token_ids = entry.job.prompt_token_ids + entry.branch.token_ids
            scored = len(entry.job.prompt_logprobs) - 1
            commands.append(Add(sequence_id, token_ids, entry.branch.rules, scored, alone_until=entry.died_at))
        return commands

    def apply(self, update: Update) -> Request | None:
        """The request that the update was for, or None if it had ended."""
        entry = self._sent.get(update.sequence_id)
        if entry is None:
            return None
        if update.error is not None:
            del self._sent[update.sequence_id]
            self.fail(
                entry.request, (InvalidInputError if update.input_at_fault else EngineGenerateError)(update.error)
            )
            return entry.request
        try:
            self._advance(entry, update)
        except Exception as cause:  # whatever stage raised, the others go on
            error = EngineGenerateError(f"The request's output could not be processed: {cause!r}")
            error.__cause__ = cause
            self.fail(entry.request, error)
        return entry.request

    def worker_lost(self) -> None:
        self._unsent = OrderedDict(self._sent | self._unsent)
        self._sent = {}
        self._aborts.clear()

    def blame(self, spans: list[Span], cause: str) -> None:
        """Call after `worker_lost`, for a death that the work in hand may have caused.

        Suspects rerun apart. One fails once it has killed two workers alone at the same place; each of those
        workers had passed the probe.
        """
        for span in spans:
            entry = self._unsent.get(span.sequence_id)
            if entry is None:
                continue
            if span.start >= entry.died_at:  # it had been cleared
                entry.lone_deaths = 0
            entry.died_at = max(entry.died_at, span.end)
            entry.lone_deaths += len(spans) == 1
            if entry.lone_deaths >= 2:
                message = f"This request crashed the worker twice while running alone, so it was isolated: {cause}"
                self.fail(entry.request, EngineGenerateError(message))

    def _advance(self, entry: _Entry, update: Update) -> None:
        request, job = entry.request, entry.job
        if job.cached_tokens is None:
            job.cached_tokens = update.cached_tokens
        for score in update.prompt_scores:
            token_id = job.prompt_token_ids[len(job.prompt_logprobs)]
            job.prompt_logprobs.append(job.wording.logprobs(token_id, score))
        if not update.token_ids:
            return
        self._changed[request] = None
        entry.branch.token_ids += update.token_ids
        if job.search.take(entry.branch, update):
            self._drop(update.sequence_id, tell_worker=not update.finished)
            open_ids = self._admitted[request].sequence_ids
            open_ids.remove(update.sequence_id)
            if not open_ids:
                self._start_round(request, job)

    def _start_round(self, request: Request, job: Job) -> None:
        branches = job.search.next_round()
        for branch, sequence_id in zip(branches, self._sequence_ids, strict=False):
            self._unsent[sequence_id] = _Entry(request, job, branch)
            self._admitted[request].sequence_ids.add(sequence_id)
        if not branches:
            self._close(request)

    def _drop(self, sequence_id: int, *, tell_worker: bool) -> None:
        self._unsent.pop(sequence_id, None)
        if self._sent.pop(sequence_id, None) and tell_worker:
            self._aborts.append(Abort(sequence_id))

    def _close(self, request: Request) -> None:
        if request.done:
            return
        self._backlog.discard(request)
        self._preparing.discard(request)
        if admission := self._admitted.pop(request, None):
            self._admitted_bytes -= admission.cost_bytes
            for sequence_id in admission.sequence_ids:
                self._drop(sequence_id, tell_worker=True)
        del self._by_name[request.request_id][request]
        if not self._by_name[request.request_id]:
            del self._by_name[request.request_id]
        request.done = True
        self._changed[request] = None


def _cost_bytes(request: Request) -> int:
    """Outputs are left out: the KV cache bounds the tokens of running sequences."""
    top_count = request.params.prompt_logprobs
    scores = 0 if top_count is None else abs(top_count) + 1
    return request.prompt.size * (_BYTES_PER_PROMPT_TOKEN + scores * _BYTES_PER_LOGPROB)
