"""An encoder's scheduler. A sequence takes one step and holds nothing afterwards, so all that it decides is the order.

API keys take turns, a sequence at a time, and so do each key's calls. Like `Scheduler`, it has no I/O or clock.
"""

from collections.abc import Mapping
from typing import Any

from outlast.common.fair_queue import MAX_OVERTAKES
from outlast.common.ipc.messages import Add, Commands, Load, Step, Update
from outlast.worker.plan import Admitted, Chunk, ChunkResult, StepPlan, TaskResult
from outlast.worker.sequence import Sequence


class _Turns:
    """The waiting sequences, in dicts by priority, API key, call and id. What has had its turn goes to the back."""

    def __init__(self) -> None:
        self._root: dict[int, Any] = {}
        self._turns = 0

    def __bool__(self) -> bool:
        return bool(self._root)

    def push(self, add: Add) -> None:
        level = self._root
        for key in (add.params.priority, *add.share):
            level = level.setdefault(key, {})
        level[add.sequence_id] = add

    def first(self) -> Add:
        """Priority is periodically ignored, so that none starve."""
        level = self._root[min(self._root) if (self._turns + 1) % (MAX_OVERTAKES + 1) else next(iter(self._root))]
        while isinstance(level, dict):
            level = next(iter(level.values()))
        first: Add = level
        return first

    def remove(self, add: Add) -> None:
        self._turns += 1
        _remove(self._root, add.params.priority, *add.share, add.sequence_id)


def _remove(level: dict[int, Any], key: int, *deeper: int) -> None:
    inner = level.pop(key)
    if deeper:
        _remove(inner, *deeper)
        if inner:
            level[key] = inner


class EncoderScheduler:
    """Has the methods of `Scheduler` that a `Stepper` calls."""

    running: tuple[Sequence, ...] = ()  # none is ever decoding

    def __init__(self, *, max_sequences: int, max_step_tokens: int) -> None:
        """A sequence with more than `max_step_tokens` gets a step to itself."""
        self._max_sequences, self._max_step_tokens = max_sequences, max_step_tokens
        self._turns = _Turns()
        self._waiting: dict[int, Add] = {}
        self._planned: set[int] = set()
        self._suspects: set[int] = set()
        self._owes_report = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._planned or self._owes_report)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def apply_commands(self, commands: Commands) -> None:
        self._owes_report = True
        for command in commands:
            if isinstance(command, Add):
                self._waiting[command.sequence_id] = command
                self._turns.push(command)
                if command.alone_until:
                    self._suspects.add(command.sequence_id)
            elif command.sequence_id in self._waiting:
                self._take(command.sequence_id)

    def decoding(self) -> list[tuple[Sequence, int]]:
        return []

    def plan(self, drafts: Mapping[int, list[int]] | None = None) -> StepPlan:
        taken, budget = list[Add](), self._max_step_tokens
        while self._turns and len(self._planned) < self._max_sequences:
            add = self._turns.first()
            if taken and (len(add.token_ids) > budget or add.alone_until or taken[0].alone_until):
                break  # a sequence suspected of a crash runs alone
            self._take(add.sequence_id)
            self._planned.add(add.sequence_id)
            taken.append(add)
            budget -= len(add.token_ids)
        return StepPlan(
            tuple(Chunk(add.sequence_id, 0, tuple(add.token_ids), (), samples=1) for add in taken),
            tuple(Admitted(add.sequence_id, add.params, b"") for add in taken),
        )

    def commit_tasks(self, plan: StepPlan, results: list[TaskResult]) -> None:
        """An encoder's plans have no tasks."""

    def schedule_ahead(self, plan: StepPlan) -> None:
        """No step depends on an earlier one's results."""

    def commit(self, plan: StepPlan, results: list[ChunkResult]) -> Step:
        updates, self._owes_report = [], False
        for chunk, result in zip(plan.chunks, results, strict=True):
            self._planned.remove(chunk.sequence_id)
            updates.append(Update(chunk.sequence_id, finished=True, error=result.error, pooled=result.pooled))
        running = len(self._planned) or min(len(self._waiting), len(updates))  # about as many as will run next
        return Step(updates, Load(running, prompt_tokens=sum(len(chunk.token_ids) for chunk in plan.chunks)))

    def _take(self, sequence_id: int) -> None:
        self._turns.remove(self._waiting.pop(sequence_id))
        self._suspects.discard(sequence_id)
