"""Builds each row's input to the sampler, from the sequence's parameters and tokens alone."""

from array import array
from dataclasses import dataclass

import numpy as np

from outlast.backends.protocol import SamplingRow
from outlast.common.ipc.sequence_params import Sampling, SequenceParams, ThinkingBudget
from outlast.worker.execution.grammars import Matcher
from outlast.worker.plan import UNKNOWN_TOKEN, Chunk, ChunkResult

_MASK = 2**64 - 1
_UNUSED = Sampling()
_MAX_LEADING_TOKENS = 2  # tokens that a model may generate before it opens its reasoning


@dataclass(slots=True)
class SequenceState:
    """The runner's own copy of a sequence, which it keeps up to date from the plans."""

    id: int
    params: SequenceParams
    token_ids: "array[int]"
    matcher: Matcher | None = None

    def advance(self, chunk: Chunk) -> None:
        if chunk.samples:  # the chunk ends the sequence, and overwrites any rejected draft tokens
            self.token_ids[chunk.start :] = array("i", chunk.token_ids)
        if self.matcher:
            self.matcher.forget_before(chunk.end - chunk.samples + 1 - self.params.prompt_length)

    def resolve_unknown(self, result: ChunkResult) -> None:
        """Fills in the token that an overlapped step was planned without."""
        if self.token_ids[-1] == UNKNOWN_TOKEN:
            self.token_ids[-1] = result.token_ids[0] if result.token_ids else 0


def _mix(value: int) -> int:
    """SplitMix64's step."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def uniform(seed: int, position: int) -> float:
    return (_mix(_mix(seed) ^ position) >> 11) / 2**53


def next_token(sequence: SequenceState, position: int) -> SamplingRow:
    """The row that samples the token after `position`."""
    params, tokens = sequence.params, sequence.token_ids
    if position + 1 < len(tokens):
        tokens = tokens[: position + 1]
    allowed = sequence.matcher.allowed_after(tokens, params.prompt_length) if sequence.matcher else None
    mask = allowed.mask if allowed else None
    is_early = len(tokens) < params.min_length and not (allowed and allowed.is_complete)
    banned = list(params.early_banned_ids) if is_early else []
    for word in params.bad_words:
        start = len(tokens) - len(word) + 1
        if start >= params.prompt_length and tuple(tokens[start:]) == word[:-1]:
            banned.append(word[-1])
    settings, budget = params.sampling, params.thinking_budget
    # A grammar refuses the closing token in the middle of a character, so it may have to wait.
    if budget and _allows(mask, budget.closing) and _is_spent(budget, tokens, params.prompt_length):
        settings, banned = Sampling(allowed_token_ids=(budget.closing,), scores_adjusted=settings.scores_adjusted), []
    window = params.penalty_window
    history, prompt_length = (tokens, params.prompt_length) if window is None else (tokens[-window:], 0)
    random_value, scored = uniform(params.seed, len(tokens)), params.logprob_token_ids
    return SamplingRow(
        settings, random_value, history, prompt_length, banned, params.logprobs, mask=mask, scored_token_ids=scored
    )


def is_grammatical(sequence: SequenceState, token_id: int) -> bool:
    """Whether the sequence's grammar, if any, allows this token next."""
    matcher = sequence.matcher
    return not matcher or _allows(
        matcher.allowed_after(sequence.token_ids, sequence.params.prompt_length).mask, token_id
    )


def _allows(mask: bytes | None, token_id: int) -> bool:
    return mask is None or bool(mask[token_id // 8] >> token_id % 8 & 1)


def _is_spent(budget: ThinkingBudget, tokens: "array[int]", prompt_length: int) -> bool:
    """Whether the reasoning is still open and has used up its budget. Reasoning tokens in the prompt count too."""
    ids = np.frombuffer(tokens, np.int32)
    first = 0 if budget.may_be_open else prompt_length
    starts = first + np.flatnonzero(ids[first : prompt_length + _MAX_LEADING_TOKENS + 1] == budget.opening[0])
    return any(
        len(ids) - start >= budget.tokens
        and tuple(tokens[start : start + len(budget.opening)]) == budget.opening
        and budget.closing not in ids[start:]
        for start in starts[-1:].tolist()
    )


def prompt_token(sequence: SequenceState, position: int) -> SamplingRow:
    """The row that scores the prompt's token after `position`."""
    return SamplingRow(
        _UNUSED, logprobs=sequence.params.prompt_logprobs, given_token_id=sequence.token_ids[position + 1]
    )
