"""Every open request and its tokens so far: all that it takes to go on with another worker.

No I/O, no clock and no threads. A request moves from the backlog through preparation to being open. Each branch
of an open request is unsent and then sent, and all that were sent are sent again to the next worker.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from outlast.common.errors import EngineGenerateError, InvalidInputError
from outlast.common.fair_queue import FairQueue
from outlast.common.messages import Abort, Add, Commands, Update
from outlast.common.progress import Span
from outlast.engine.request import Branch, Job, Request
from outlast.inputs.rules import logprob_entries

_BYTES_PER_TOKEN = 48  # a Python integer in a list
_BYTES_PER_LISTED_ID = 100  # in a set or a dict, and sometimes in two
_BYTES_PER_LOGPROB = 250
_PICTURES_AHEAD = 8  # requests with pictures in preparation
_LOOKAHEAD = 64  # sequences that wait in the worker, beyond twice its batch


def most_sent(max_sequences: int) -> int:
    return 2 * max_sequences + _LOOKAHEAD


@dataclass(slots=True)
class _Admission:
    cost_bytes: int
    branch_bytes: int  # what the worker holds for each of its branches
    sequence_ids: set[int] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Entry:
    request: Request
    admission: _Admission
    job: Job
    branch: Branch
    died_at: int = 0  # while it is a suspect: the end of the span that was in hand when a worker died
    lone_deaths: int = 0

    @property
    def length(self) -> int:
        return len(self.job.prompt_token_ids) + len(self.branch.token_ids)


class Journal:
    def __init__(self, *, max_sent: int, budget_bytes: int) -> None:
        """Half of the budget is for what this process holds, and half for the worker's copies."""
        self._max_sent, self._half_budget_bytes = max_sent, budget_bytes // 2
        self._by_name: dict[str, dict[Request, None]] = {}  # callers may reuse an id
        self._backlog: FairQueue[Request] = FairQueue()
        self._admitted: dict[Request, _Admission] = {}
        self._admitted_bytes = self._sent_bytes = 0
        self._preparing: set[Request] = set()
        self._entries: dict[int, _Entry] = {}
        self._unsent: FairQueue[int] = FairQueue()
        self._sent: dict[int, _Entry] = {}
        self._must_replay = False
        self._sequence_ids = itertools.count(1)
        self._aborts: list[Abort] = []
        self._changed: dict[Request, None] = {}

    @property
    def worker_has_work(self) -> bool:
        return bool(self._sent)

    @property
    def unfinished(self) -> int:
        """Sequences, with one for each request that has none yet."""
        return len(self._backlog) + len(self._preparing) + len(self._entries)

    @property
    def tokens_promised(self) -> int:
        """The least KV cache that cuts no answer short of its max_tokens. One with none is promised its next token."""
        return max(
            (
                entry.job.wording.rules.max_length if entry.request.params.max_tokens else entry.length + 1
                for entry in self._entries.values()
            ),
            default=0,
        )

    def submit(self, request: Request) -> None:
        self._by_name.setdefault(request.request_id, {})[request] = None
        self._backlog.push(request, request.priority)

    def next_to_prepare(self) -> Request | None:
        """Stays a little ahead of the worker, within the budget. A request past the whole budget runs alone."""
        if not self._backlog or len(self._admitted) >= self._max_sent:
            return None
        admission = _estimate(self._backlog.peek())
        if self._backlog.peek().prompt.images:
            admission.cost_bytes += self._half_budget_bytes // _PICTURES_AHEAD  # until their size is known
        if self._admitted and self._admitted_bytes + admission.cost_bytes > self._half_budget_bytes:
            return None
        request = self._backlog.pop()
        self._admitted[request] = admission
        self._admitted_bytes += admission.cost_bytes
        self._preparing.add(request)
        return request

    def open(self, request: Request, job: Job) -> None:
        if not request.done:
            self._preparing.remove(request)
            request.job = job
            if request.prompt.images:
                self._charge_pictures(request, job)
            self._charge(request, len(job.wording.rules.grammar or ""))
            self._start_round(request, job)

    def abort(self, request: Request) -> None:
        if request.job and not request.done:
            with self._failing_alone(request):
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
        commands: Commands = [*map(self._add, self._sent)] if self._must_replay else [*self._aborts]
        self._must_replay, self._aborts = False, []
        while self._unsent and len(self._sent) < self._max_sent and self._sent_bytes <= self._half_budget_bytes:
            sequence_id = self._unsent.pop()
            entry = self._sent[sequence_id] = self._entries[sequence_id]
            self._sent_bytes += entry.admission.branch_bytes
            commands.append(self._add(sequence_id))
        return commands

    def apply(self, update: Update) -> Request | None:
        """The request that the update was for, or None if it had ended."""
        entry = self._sent.get(update.sequence_id)
        if entry is None:
            return None
        if update.error is not None:
            kind = InvalidInputError if update.input_at_fault else EngineGenerateError
            self.fail(entry.request, kind(update.error))
        else:
            with self._failing_alone(entry.request):
                self._advance(entry, update)
        return entry.request

    def worker_lost(self) -> None:
        self._must_replay = True

    def blame(self, spans: list[Span], cause: str) -> None:
        """For a death that the work in hand may have caused.

        Suspects rerun apart. One fails once it has killed two workers alone at the same place; each of those
        workers had passed the probe.
        """
        for span in spans:
            entry = self._sent.get(span.sequence_id)
            if entry is None:
                continue
            if span.start >= entry.died_at:  # it had been cleared
                entry.lone_deaths = 0
            entry.died_at = max(entry.died_at, span.end)
            entry.lone_deaths += len(spans) == 1
            if entry.lone_deaths >= 2:
                message = f"This request crashed the worker twice while running alone, so it was isolated: {cause}"
                self.fail(entry.request, EngineGenerateError(message))

    @contextlib.contextmanager
    def _failing_alone(self, request: Request) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:  # a panic in a Rust library is no Exception
            self.fail(request, EngineGenerateError.caused_by(cause, "The request's output could not be processed"))

    def _charge_pictures(self, request: Request, job: Job) -> None:
        size = sum(len(tile.pixels) for tile in job.wording.rules.tiles) + len(job.prompt_token_ids) * _BYTES_PER_TOKEN
        self._charge(request, size, advanced=self._half_budget_bytes // _PICTURES_AHEAD)

    def _charge(self, request: Request, size_bytes: int, advanced: int = 0) -> None:
        admission = self._admitted[request]
        admission.branch_bytes += size_bytes
        admission.cost_bytes += size_bytes - advanced
        self._admitted_bytes += size_bytes - advanced

    def _add(self, sequence_id: int) -> Add:
        entry = self._entries[sequence_id]
        token_ids, scored = entry.job.prompt_token_ids + entry.branch.token_ids, len(entry.job.prompt_logprobs) - 1
        return Add(sequence_id, token_ids, entry.branch.rules, scored, alone_until=entry.died_at)

    def _advance(self, entry: _Entry, update: Update) -> None:
        request, job = entry.request, entry.job
        job.note(update)
        if not update.token_ids:
            return
        self._changed[request] = None
        if entry.length >= entry.died_at:
            entry.died_at = 0
        entry.branch.token_ids += update.token_ids
        if job.search.take(entry.branch, update):
            self._drop(update.sequence_id, tell_worker=not update.finished)
            if not entry.admission.sequence_ids:
                self._start_round(request, job)

    def _start_round(self, request: Request, job: Job) -> None:
        admission, branches = self._admitted[request], job.search.next_round()
        for branch, sequence_id in zip(branches, self._sequence_ids, strict=False):
            self._entries[sequence_id] = _Entry(request, admission, job, branch)
            self._unsent.push(sequence_id, request.priority)
            admission.sequence_ids.add(sequence_id)
        if not branches:
            self._close(request)

    def _drop(self, sequence_id: int, *, tell_worker: bool) -> None:
        admission = self._entries.pop(sequence_id).admission
        admission.sequence_ids.remove(sequence_id)
        self._unsent.discard(sequence_id)
        if self._sent.pop(sequence_id, None):
            self._sent_bytes -= admission.branch_bytes
            if tell_worker:
                self._aborts.append(Abort(sequence_id))

    def _close(self, request: Request) -> None:
        if request.done:
            return
        self._backlog.discard(request)
        self._preparing.discard(request)
        if admission := self._admitted.pop(request, None):
            self._admitted_bytes -= admission.cost_bytes
            for sequence_id in list(admission.sequence_ids):
                self._drop(sequence_id, tell_worker=True)
        del self._by_name[request.request_id][request]
        if not self._by_name[request.request_id]:
            del self._by_name[request.request_id]
        request.done = True
        self._changed[request] = None


def _estimate(request: Request) -> _Admission:
    """From the request as it came. One choice's output is left out, since the KV cache bounds what is running."""
    params, prompt_tokens = request.params, request.prompt.size
    lists = (params.stop_token_ids, params.allowed_token_ids, params.logit_bias, *(params.bad_words or ()))
    branch_bytes = prompt_tokens * _BYTES_PER_TOKEN + sum(len(items or ()) for items in lists) * _BYTES_PER_LISTED_ID
    kept_tokens = (params.width - 1) * (params.max_tokens or 0)
    logprobs = logprob_entries(params, prompt_tokens, kept_tokens)
    return _Admission(branch_bytes + kept_tokens * _BYTES_PER_TOKEN + logprobs * _BYTES_PER_LOGPROB, branch_bytes)
