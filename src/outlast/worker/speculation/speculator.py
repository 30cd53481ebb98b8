"""Builds each step's drafts from three sources: tokens that a grammar forces, prompt lookup and a model."""

import math
import time
from collections.abc import Callable

from cachetools import LRUCache

from outlast.common.ipc.messages import MAX_DRAFT_TOKENS
from outlast.common.sizes import ceil_div
from outlast.worker.execution import sampling
from outlast.worker.execution.grammars import Matcher
from outlast.worker.execution.sampling import SequenceState
from outlast.worker.plan import ChunkResult, StepPlan
from outlast.worker.sequence import Sequence
from outlast.worker.speculation import ngram
from outlast.worker.speculation.draft import Draft, Guesser
from outlast.worker.speculation.policy import Average, DecodeStep, Policy

_CONFIDENCE_LEVELS = 10
_AS_GOOD_AS_A_MODEL = 0.8  # a looked-up token with this chance saves a pass of the model


class Speculator:
    def __init__(
        self,
        matcher_of: Callable[[int], Matcher | None],
        model: Guesser | None,
        *,
        max_rows: int,
        max_tokens: int = MAX_DRAFT_TOKENS,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Guesses fill a step up to `max_rows`, with at most `max_tokens` for a sequence. Forced tokens go beyond."""
        self._matcher_of, self._model, self._clock = matcher_of, model, clock
        self._max_rows, self._max_tokens, self._policy = max_rows, max_tokens, Policy()
        # Acceptance rates, given that the draft's earlier tokens are accepted.
        self._by_match = [Average(length / (length + 3), memory=32) for length in range(ngram.LONGEST_MATCH + 1)]
        levels = [(level + 1) / (_CONFIDENCE_LEVELS + 1) for level in range(_CONFIDENCE_LEVELS)]
        self._by_confidence = [[Average(level**0.5, memory=64) for level in levels] for is_greedy in (False, True)]
        self._by_sequence: LRUCache[int, Average] = LRUCache(2 * max_rows)  # the model's, on that sequence
        self._drafts: dict[int, Draft] = {}
        self._sequences = self._spare_rows = 0
        self._least_chance = self._started_at = self._drafted_at = 0.0

    @property
    def runs_model(self) -> bool:
        return self._model is not None

    def propose(self, decoding: list[tuple[Sequence, int]], *, is_decode_only: bool) -> dict[int, list[int]]:
        """Returns the draft tokens by sequence id, given each decoding sequence and how many it has room for."""
        self._started_at, self._drafts, self._sequences = self._clock(), {}, len(decoding)
        self._spare_rows = max(self._max_rows - len(decoding), 0) if is_decode_only else 0
        self._least_chance = self._policy.least_chance(len(decoding))
        for sequence, room in decoding:
            if room > 0 and (self._spare_rows or sequence.params.grammar):
                state = SequenceState(
                    sequence.id, sequence.params, sequence.token_ids[:], self._matcher_of(sequence.id)
                )
                rows = min(ceil_div(self._spare_rows, len(decoding)), self._max_tokens)
                self._drafts[sequence.id] = Draft(
                    sequence, state, len(state.token_ids), min(room, MAX_DRAFT_TOKENS), rows
                )
        if self._model and self._spare_rows:
            self._ask_model(self._model, {sequence.id for sequence, _ in decoding})
        for draft in self._drafts.values():
            self._copy(draft, 0)
        self._drafted_at = self._clock()
        return {sequence_id: draft.token_ids for sequence_id, draft in self._drafts.items()}

    def observe(self, plan: StepPlan, results: list[ChunkResult]) -> None:
        """Learns from the step that followed `propose`."""
        if self._model:
            self._model.after_step(plan, results)
        now, accepted = self._clock(), 0
        for chunk, result in zip(plan.chunks, results, strict=True) if self._drafts else ():
            guesses = self._drafts[chunk.sequence_id].guesses if chunk.sequence_id in self._drafts else []
            for at, ((token_id, rates), sampled_id) in enumerate(zip(guesses, result.token_ids, strict=False), 1):
                for rate in rates:
                    rate.add(token_id == sampled_id)
                if token_id != sampled_id:
                    break
                accepted += at < chunk.samples
        if plan.chunks and len(plan.chunks) == self._sequences and not (plan.admitted or plan.tasks):
            rows = sum(len(chunk.token_ids) for chunk in plan.chunks) - self._sequences
            times = self._drafted_at - self._started_at, now - self._drafted_at
            self._policy.on_decode(DecodeStep(self._sequences, rows, accepted, *times))
        else:
            self._policy.on_prefill(now - self._drafted_at)

    def _ask_model(self, model: Guesser, sequence_ids: set[int]) -> None:
        drafts, has_begun = list(self._drafts.values()), False
        rates = {each: self._by_sequence.setdefault(each, Average(0.65, memory=32)) for each in self._drafts}
        while True:
            for draft in drafts:
                self._copy(draft, _AS_GOOD_AS_A_MODEL)
            chances = [(draft, draft.chance * rates[draft.state.id].value) for draft in drafts if draft.room]
            drafts = [draft for draft, chance in chances if self._has_row(draft, chance)][: self._spare_rows]
            if not self._policy.is_pass_worthwhile(
                self._sequences, (each for draft, each in chances if draft in drafts)
            ):
                break
            if not has_begun:
                model.begin_step(sequence_ids)
            has_begun, start = True, self._clock()
            guessed = [(draft, guess) for draft, guess in zip(drafts, model.guess(drafts), strict=True) if guess]
            if len(guessed) == len(drafts):  # else it may have been catching up with a prompt
                self._policy.on_pass(self._clock() - start)
            for draft, (token_id, logprob) in guessed:
                level = min(int(_CONFIDENCE_LEVELS * math.exp(logprob)), _CONFIDENCE_LEVELS - 1)
                rate = self._by_confidence[draft.state.params.sampling.temperature == 0][level]
                self._add(draft, token_id, rate.value, (rate, rates[draft.state.id]))
            drafts = [draft for draft, _ in guessed]
        if not has_begun:
            for rate in rates.values():
                rate.fade()

    def _copy(self, draft: Draft, least_rate: float) -> None:
        """Adds what costs no time to find: forced tokens, and looked-up ones whose acceptance rate is high enough."""
        state, found = draft.state, None
        while draft.room:
            allowed = state.matcher and state.matcher.allowed_after(state.token_ids, state.params.prompt_length)
            if allowed and allowed.forced_id is not None:
                self._add(draft, allowed.forced_id, 1.0, ())
                found = None
                continue
            if not self._has_row(draft, draft.chance):
                return
            found = found or ngram.look_up(state.token_ids)
            token_id, length = next(found, (0, 0))
            rate = self._by_match[length]
            if not length or rate.value < least_rate or not sampling.is_grammatical(state, token_id):
                return
            self._add(draft, token_id, rate.value, (rate,))

    def _has_row(self, draft: Draft, chance: float) -> bool:
        return bool(draft.rows and self._spare_rows) and chance >= self._least_chance

    def _add(self, draft: Draft, token_id: int, rate: float, rates: tuple[Average, ...]) -> None:
        """Appends the token if it is worth a row, and else ends the draft. Its rates learn from it either way."""
        if not draft.room:
            return
        draft.guesses.append((token_id, rates))
        chance = draft.chance * rate
        is_certain = draft.is_certain and not rates
        if token_id in draft.state.params.stop_token_ids or not (is_certain or self._has_row(draft, chance)):
            draft.room = 0
            return
        if draft.state.matcher and draft.is_certain and not is_certain:
            draft.state.matcher.save(draft.state.token_ids, draft.state.params.prompt_length)
        draft.state.token_ids.append(token_id)
        draft.chance, draft.room, draft.is_certain = chance, draft.room - 1, is_certain
        if not is_certain:
            draft.rows, self._spare_rows = draft.rows - 1, self._spare_rows - 1
