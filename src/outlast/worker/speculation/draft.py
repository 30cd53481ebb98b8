"""A sequence's draft tokens for one step, and the interface of a model that guesses them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from outlast.worker.execution.sampling import SequenceState
from outlast.worker.plan import ChunkResult, StepPlan
from outlast.worker.sequence import Sequence
from outlast.worker.speculation.policy import Average


@dataclass(slots=True, eq=False)
class Draft:
    sequence: Sequence
    state: SequenceState  # a copy of it, with the draft tokens at its end
    known: int  # the length without them
    room: int  # for further tokens
    rows: int  # for further tokens that may be rejected
    chance: float = 1.0  # that all of them are accepted
    is_certain: bool = True  # a grammar forces all of them
    # Each token with the acceptance rates that it counts towards. The last may have been too unlikely for a row.
    guesses: list[tuple[int, tuple[Average, ...]]] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        return self.state.token_ids[self.known :].tolist()


class Guess(NamedTuple):
    token_id: int
    logprob: float


class Guesser(Protocol):
    def begin_step(self, sequence_ids: Collection[int]) -> None:
        """Called before a step's first `guess`, with all the sequences that are decoding."""

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        """Guesses each draft's next token. None means that it has no guess in this step."""

    def after_step(self, plan: StepPlan, results: list[ChunkResult]) -> None:
        """Called after each step of the target, before it is committed."""
