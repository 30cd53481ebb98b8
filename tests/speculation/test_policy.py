"""The real speculator in a world whose costs and acceptance rates are known, on a made-up clock."""

import math
import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.worker.plan import Chunk, ChunkResult, StepPlan
from outlast.worker.sequence import Sequence
from outlast.worker.speculation import ngram
from outlast.worker.speculation.draft import Guess
from outlast.worker.speculation.speculator import Speculator


class World:
    """The token at position n is n, so prompt lookup finds nothing. A plain step takes one second, give or take."""

    def __init__(self, *, acceptance, pass_cost, row_cost, streams=1):
        self.acceptance, self.pass_cost, self.row_cost, self.streams = acceptance, pass_cost, row_cost, streams
        self.rng, self.now, self.count = random.Random(0), 0.0, 0
        self.speculator = Speculator(lambda sequence_id: None, self, max_rows=16, clock=lambda: self.now)

    def begin_step(self, sequence_ids):
        pass

    def after_step(self, plan, results):
        pass

    def guess(self, drafts):
        self.now += self.pass_cost
        lengths = (len(draft.state.token_ids) for draft in drafts)
        return [Guess(length if self.rng.random() < self.acceptance else -1, math.log(0.5)) for length in lengths]

    def speedup(self, requests=20):
        start, plain = self.now, 0.0
        for _ in range(requests):
            params = SequenceParams(prompt_length=1, max_length=1000)
            sequences = [Sequence(Add(self.count + at, [0], params)) for at in range(self.streams)]
            self.count += self.streams
            for _ in range(100):
                self.step(sequences)
            plain += sum(len(each.token_ids) - 1 for each in sequences) / self.streams
        return plain / (self.now - start)

    def step(self, sequences):
        drafts = self.speculator.propose([(each, 100) for each in sequences], is_decode_only=True)
        chunks, results = [], []
        for sequence in sequences:
            draft, length = drafts.get(sequence.id, []), len(sequence.token_ids)
            chunks.append(Chunk(sequence.id, length - 1, (length - 1, *draft), (), samples=1 + len(draft)))
            results.append(ChunkResult(list(range(length, length + 1 + len(draft)))))
            sequence.token_ids.extend(range(length, length + 1 + [*draft, -1].index(-1)))
        self.now += (1 + self.row_cost * sum(map(len, drafts.values()))) * self.rng.uniform(0.9, 1.1)
        self.speculator.observe(StepPlan(tuple(chunks)), results)


def best_fixed_speedup(acceptance, pass_cost, row_cost, streams):
    """For the best constant number of draft tokens, as a user who knew all would set it."""
    counts = range(16 // streams)
    return max(sum(acceptance**at for at in range(n + 1)) / (1 + n * (pass_cost + streams * row_cost)) for n in counts)


@pytest.mark.parametrize(
    ("acceptance", "pass_cost", "row_cost", "streams"),
    [(0.75, 0.05, 0.02, 1), (0.9, 0.15, 0.02, 1), (0.5, 0.1, 0.05, 1), (0.75, 0.05, 0.3, 1), (0.75, 0.05, 0.03, 4)],
)
def test_it_comes_near_the_best_fixed_length(acceptance, pass_cost, row_cost, streams):
    world = World(acceptance=acceptance, pass_cost=pass_cost, row_cost=row_cost, streams=streams)
    assert world.speedup(10) > 0.93 * best_fixed_speedup(acceptance, pass_cost, row_cost, streams)


@pytest.mark.parametrize(
    ("acceptance", "pass_cost", "row_cost", "streams"),
    [(0, 0.05, 0.02, 1), (0, 0.4, 0.3, 1), (0.9, 2, 0.02, 1), (0.6, 0.1, 0.8, 1), (0.6, 0.1, 0.12, 8), (1, 1, 1, 16)],
)
def test_a_draft_that_does_not_pay_costs_under_three_percent(acceptance, pass_cost, row_cost, streams):
    assert World(acceptance=acceptance, pass_cost=pass_cost, row_cost=row_cost, streams=streams).speedup() > 0.97


def test_it_takes_up_a_draft_model_that_has_become_useful():
    world = World(acceptance=0, pass_cost=0.05, row_cost=0.02)
    world.speedup(5)
    world.acceptance = 0.8
    world.speedup(3)
    assert world.speedup(3) > 2


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for length in range(1, ngram.LONGEST_MATCH + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    length, end = max(matches, default=(0, len(tokens)))
    expected = [(token, min(length + at, ngram.LONGEST_MATCH)) for at, token in enumerate((tokens[end:] * 9)[:9])]
    assert [each for each, _ in zip(ngram.look_up(array("i", tokens)), range(9), strict=False)] == expected
