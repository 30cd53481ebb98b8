"""Every open request and its tokens so far, which is all that a new worker needs to continue them.

The journal has no I/O, clock or threads. A request is queued, then prepared, then opened. Its branches are sent to
the worker as slots become free, and all sent branches are replayed to the next worker. A sent branch may be
withdrawn, to give its slot to a call that has fewer.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from outlast.common.errors import EngineGenerateError, InvalidInputError
from outlast.common.fair_queue import FairQueue, Item
from outlast.common.ipc.messages import Abort, Add, Commands, Update
from outlast.common.ipc.progress import Span
from outlast.engine.budget import Budget, Charge
from outlast.engine.request import Request
from outlast.engine.search import Branch, Search
from outlast.frontend.request import PreparedRequest, Prompt
from outlast.frontend.resolver import footprint

_LOOKAHEAD = 64  # sequences that wait in the worker, beyond twice its batch


def max_sent_sequences(max_sequences: int) -> int:
    return 2 * max_sequences + _LOOKAHEAD


@dataclass(slots=True)
class _Admission:
    charge: Charge
    entries: dict["_Entry", None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Entry:
    request: Request
    admission: _Admission
    search: Search
    branch: Branch
    sequence_id: int = 0  # new for each send, so that late updates cannot count twice
    died_at: int = 0  # for a crash suspect: the end of the token span that was running when a worker died
    lone_deaths: int = 0

    @property
    def length(self) -> int:
        return len(self.search.prompt_token_ids) + len(self.branch.token_ids)


class Journal:
    def __init__(self, *, max_sent: int, budget_bytes: int) -> None:
        self._max_sent, self._budget = max_sent, Budget(budget_bytes)
        self._by_request_id: dict[str, dict[Request, None]] = {}  # callers may reuse an id
        self._requests: FairQueue[Request] = FairQueue()  # a request with a slot may be prepared
        self._admitted: dict[Request, _Admission] = {}
        self._branches: FairQueue[_Entry] = FairQueue()  # a branch with a slot is in the worker
        self._sent: dict[int, _Entry] = {}
        self._sent_bytes = 0
        self.unfinished = 0
        """The number of unfinished sequences. A request that has none yet counts as one."""
        self._must_replay = False
        self._sequence_ids = itertools.count(1)
        self._aborts: list[Abort] = []
        self._changed: dict[Request, None] = {}
        self._unvalidated: list[Request] = []

    @property
    def worker_has_work(self) -> bool:
        return bool(self._sent)

    @property
    def tokens_promised(self) -> int:
        """The KV cache tokens needed to cut no answer short of its max_tokens, or without one, of its next token."""
        return max(
            (
                params.max_length if (params := entry.search.request.sequence).has_max_tokens else entry.length + 1
                for admission in self._admitted.values()
                for entry in admission.entries
            ),
            default=0,
        )

    def submit(self, request: Request) -> None:
        given = request.input
        self._by_request_id.setdefault(given.request_id, {})[request] = None
        self._requests.push(request, given.share, (given if isinstance(given, Prompt) else given.sequence).priority)
        self.unfinished += 1

    def admit(self) -> Iterator[Request]:
        """Opens requests a little ahead of the worker, within the budget. Yields those that need preparing first."""
        while request := self._next_admitted():
            if isinstance(request.input, Prompt) or request.input.image_files:
                yield request
            else:
                self.open(request, request.input)

    def open(self, request: Request, prepared: PreparedRequest) -> None:
        if not request.done:
            request.input, request.params = prepared, None
            self._budget.resize(self._admitted[request].charge, prepared.footprint.total_bytes)
            with self._isolating_errors(request):
                request.search = request.new_search(prepared)
                self.unfinished -= 1
                self._start_round(request, request.search)

    def abort(self, request: Request) -> None:
        if request.search and not request.done:
            with self._isolating_errors(request):
                request.search.abort()
        self._close(request)

    def abort_named(self, request_id: str) -> None:
        for request in list(self._by_request_id.get(request_id, ())):
            self.abort(request)

    def fail(self, request: Request, error: Exception) -> None:
        if not request.done:
            request.error = error
            self._close(request)

    def fail_all(self, error: Exception) -> None:
        for request in [request for requests in self._by_request_id.values() for request in requests]:
            self.fail(request, error)

    def take_changed(self) -> Iterable[Request]:
        """Returns the requests that have new output or have ended since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    def take_unvalidated(self) -> list[Request]:
        """Returns the requests whose answers are complete, and which stay open until `accept` or `fail`."""
        unvalidated, self._unvalidated = self._unvalidated, []
        return unvalidated

    def accept(self, request: Request) -> None:
        if not request.done:
            request.is_validated = True
            self._close(request)

    def take_commands(self) -> Commands:
        """Returns the commands for a ready worker. A new worker is first sent the lost worker's sequences."""
        replayed, fresh = list(self._sent.values()) if self._must_replay else [], []
        while entry := next(filter(self._may_send, self._branches.candidates(self._max_sent)), None):
            if victim := _grant_slot(self._branches, entry, self._max_sent):
                self._withdraw(victim, tell_worker=True)
            entry.sequence_id = next(self._sequence_ids)
            self._sent[entry.sequence_id] = entry
            self._sent_bytes += entry.search.request.footprint.branch_bytes
            fresh.append(entry)
        aborts = [] if self._must_replay else self._aborts
        self._must_replay, self._aborts = False, []
        return [*aborts, *(_add(entry) for entry in dict.fromkeys(replayed + fresh) if entry.sequence_id)]

    def apply(self, update: Update) -> Request | None:
        """Applies a worker's update. Returns its request, or None if the update is stale."""
        entry = self._sent.get(update.sequence_id)
        if entry is None:
            return None
        if update.error is not None:
            kind = InvalidInputError if update.input_at_fault else EngineGenerateError
            self.fail(entry.request, kind(update.error))
        else:
            with self._isolating_errors(entry.request):
                self._advance(entry, update)
        return entry.request

    def worker_lost(self) -> None:
        self._must_replay = True

    def blame(self, spans: list[Span], cause: str) -> None:
        """Marks the sequences that were running when a worker died as suspects.

        Suspects are rerun in isolation. A suspect fails once it has crashed two workers while running alone at the
        same position. Both workers had passed their startup probe, so the machine is not at fault.
        """
        for span in spans:
            entry = self._sent.get(span.sequence_id)
            if entry is None:
                continue
            if span.start >= entry.died_at:  # it had since passed the position of the last crash
                entry.lone_deaths = 0
            entry.died_at = max(entry.died_at, span.end)
            entry.lone_deaths += len(spans) == 1
            if entry.lone_deaths >= 2:
                message = f"This request crashed the worker twice while running alone, so it was isolated: {cause}"
                self.fail(entry.request, EngineGenerateError(message))

    @contextlib.contextmanager
    def _isolating_errors(self, request: Request) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:  # a panic in a Rust library is no Exception
            self.fail(request, EngineGenerateError.caused_by(cause, "The request's output could not be processed"))

    def _next_admitted(self) -> Request | None:
        while True:
            for at, request in enumerate(itertools.islice(self._requests.candidates(self._max_sent), self._max_sent)):
                if request in self._admitted:  # it stayed open when it was displaced
                    _grant_slot(self._requests, request, self._max_sent)
                    break
                if charge := self._budget.admit(self._size_bytes(request), request.input.share, is_first=at == 0):
                    _grant_slot(self._requests, request, self._max_sent)
                    self._admitted[request] = _Admission(charge)
                    return request
            else:
                return None

    def _size_bytes(self, request: Request) -> int:
        if isinstance(given := request.input, PreparedRequest):
            return given.footprint.total_bytes
        assert request.params
        most_tokens = len(given.token_ids or given.text or "")
        return footprint(request.params, most_tokens, self._budget.image_bytes * bool(given.images)).total_bytes

    def _may_send(self, entry: _Entry) -> bool:
        """Whether the worker's budget allows sending. A call's first branch always fits, as its request was charged."""
        return self._sent_bytes <= self._budget.worker_bytes or not self._branches.slots_of(entry)

    def _advance(self, entry: _Entry, update: Update) -> None:
        request, search = entry.request, entry.search
        search.take_prompt_results(update)
        if not (update.token_ids or update.pooled):
            return
        self._changed[request] = None
        if entry.length >= entry.died_at:
            entry.died_at = 0
        entry.branch.token_ids += update.token_ids
        if search.take(entry.branch, update):
            self._drop(entry, tell_worker=not update.finished)
            if not entry.admission.entries:
                self._start_round(request, search)

    def _start_round(self, request: Request, search: Search) -> None:
        admission, branches = self._admitted[request], search.next_round()
        for branch in branches:
            entry = _Entry(request, admission, search, branch)
            self._branches.push(entry, request.input.share, branch.params.priority)
            admission.entries[entry] = None
        self.unfinished += len(branches)
        if not branches and search.request.output.validation:
            self._unvalidated.append(request)
        elif not branches:
            self._close(request)

    def _drop(self, entry: _Entry, *, tell_worker: bool) -> None:
        del entry.admission.entries[entry]
        self._branches.discard(entry)
        self.unfinished -= 1
        self._withdraw(entry, tell_worker=tell_worker)

    def _withdraw(self, entry: _Entry, *, tell_worker: bool) -> None:
        if self._sent.pop(entry.sequence_id, None):
            self._sent_bytes -= entry.search.request.footprint.branch_bytes
            if tell_worker:
                self._aborts.append(Abort(entry.sequence_id))
        entry.sequence_id = 0

    def _close(self, request: Request) -> None:
        if request.done:
            return
        self._requests.discard(request)
        self.unfinished -= request.search is None
        if admission := self._admitted.pop(request, None):
            self._budget.resize(admission.charge, 0)
            for entry in list(admission.entries):
                self._drop(entry, tell_worker=True)
        del self._by_request_id[request.input.request_id][request]
        if not self._by_request_id[request.input.request_id]:
            del self._by_request_id[request.input.request_id]
        request.done = True
        self._changed[request] = None


def _grant_slot(queue: FairQueue[Item], item: Item, slots: int) -> Item | None:
    """Gives `item` a slot in the queue. Returns the item that it displaces, if any."""
    victim = next(queue.victims(item)) if len(queue.holders) >= slots else None
    if victim is not None:
        queue.revoke(victim)
    queue.grant(item)
    return victim


def _add(entry: _Entry) -> Add:
    token_ids, scored = entry.search.prompt_token_ids + entry.branch.token_ids, len(entry.search.prompt_logprobs) - 1
    return Add(entry.sequence_id, token_ids, entry.branch.params, scored, entry.died_at, entry.request.input.share)
