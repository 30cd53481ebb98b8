"""Decides whether a draft token is worth its time, from measured acceptance and measured costs. It reads no clock.

Times are in plain steps: a plain step is what the running sequences would take for one token each, without drafts.
A token is worth drafting if its chance of acceptance beats the tokens that the same time would bring otherwise.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_ALLOWANCE = 0.015  # the share of all time that a draft model may lose, so that its acceptance stays known
_FIRST_CREDIT, _MOST_CREDIT = 4, 64  # in plain steps
_ROW_COST = 0.04  # until it is measured. A dense model's is lower, and experts raise it


class Average:
    """A moving average over about `memory` values. Its first guess counts as a few values."""

    def __init__(self, guess: float, memory: int, weight: float = 4) -> None:
        self.value = self._guess = guess
        self._memory, self._weight = memory, weight

    def add(self, value: float) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (value - self.value) / self._weight

    def fade(self) -> None:
        """Drifts back to the first guess, so that what was given up is tried again."""
        self.value += (self._guess - self.value) / 64


class DecodeStep(NamedTuple):
    sequences: int
    draft_rows: int
    accepted: int
    drafting_s: float
    verifying_s: float


class RowCost:
    """What a draft token's row adds to a step, by least squares over pairs of neighbouring steps.

    Neighbours have the same contexts, and the same noise from other programs.
    """

    def __init__(self) -> None:
        self.value, self._weight = _ROW_COST, 16.0
        self._alike, self._patience = 0, 2  # steps in a row with about the same draft rows, and how many to allow

    @property
    def needs_plain_step(self) -> bool:
        return self._alike >= self._patience

    def add(self, first: DecodeStep, second: DecodeStep) -> None:
        light, heavy = sorted((first, second), key=lambda step: step.draft_rows)
        more = heavy.draft_rows - light.draft_rows
        self._alike = self._alike + 1 if 2 * more < heavy.draft_rows else 0
        if not heavy.draft_rows:  # so that a cost which was measured too high is tried again
            self.value += (_ROW_COST - self.value) / 8192
        if more:
            measured = (heavy.verifying_s - light.verifying_s) / self.plain_seconds(light) / more
            error, self._weight = min(max(measured, -0.5), 1.5) - self.value, 0.97 * self._weight + more**2
            self.value = min(max(self.value + error * more**2 / self._weight, 0.01), 1)
            if not second.draft_rows:
                self._patience = min(2 * self._patience, 256) if abs(error) * more < 0.25 else 2

    def plain_seconds(self, step: DecodeStep) -> float:
        return step.verifying_s / (1 + self.value * step.draft_rows)


class Policy:
    def __init__(self) -> None:
        self._row_costs = defaultdict[int, RowCost](RowCost)  # for 1 sequence, 2 to 3, 4 to 7 and so on
        self._plain_s = Average(0, memory=4, weight=0)
        self._pass_s = Average(0, memory=16, weight=0)
        self._tokens, self._time = Average(1, memory=32), Average(1, memory=32)  # of a step, for each sequence
        self._credit_s = 0.0  # the time that speculation has saved, plus the allowance
        self._previous: DecodeStep | None = None

    def least_chance(self, sequences: int) -> float:
        """The chance of acceptance at which a draft token pays for its row."""
        cost = self._row_costs[sequences.bit_length()]
        return math.inf if cost.needs_plain_step else cost.value * self._rate(sequences)

    def is_pass_worthwhile(self, sequences: int, chances: Iterable[float]) -> bool:
        """Whether to run the draft model once more, for tokens with these chances."""
        if not self._plain_s.value or self._credit_s < -_FIRST_CREDIT * self._plain_s.value:
            return False
        least = self.least_chance(sequences)
        gain = sum(max(chance - least, 0) for chance in chances)
        return gain > self._rate(sequences) * self._pass_s.value / self._plain_s.value

    def on_pass(self, seconds: float) -> None:
        self._pass_s.add(min(seconds, 2 * self._pass_s.value or seconds))  # a hiccup must not end drafting

    def on_prefill(self, seconds: float) -> None:
        self._earn(_ALLOWANCE * seconds)

    def on_decode(self, step: DecodeStep) -> None:
        cost, previous, self._previous = self._row_costs[step.sequences.bit_length()], self._previous, step
        if previous and previous.sequences == step.sequences:
            cost.add(previous, step)
        plain_s, seconds = cost.plain_seconds(step), step.drafting_s + step.verifying_s
        tokens = 1 + step.accepted / step.sequences
        self._plain_s.add(plain_s)
        self._tokens.add(tokens)
        self._time.add(seconds / plain_s)
        self._earn(tokens * plain_s - (1 - _ALLOWANCE) * seconds)
        if not step.draft_rows:
            self._pass_s.fade()

    def _rate(self, sequences: int) -> float:
        return sequences * max(self._tokens.value / self._time.value, 1)

    def _earn(self, seconds: float) -> None:
        self._credit_s = min(self._credit_s + seconds, _MOST_CREDIT * self._plain_s.value)
