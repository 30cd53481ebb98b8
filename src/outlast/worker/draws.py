"""Says how a sequence's next token is drawn. This depends on its rules and tokens alone, so it replays."""

from outlast.backends.protocol import Draw
from outlast.common.rules import Sampling
from outlast.worker.sequence import Sequence

_MASK = 2**64 - 1
_UNUSED = Sampling()


def _mix(value: int) -> int:
    """SplitMix64's step."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def uniform(seed: int, position: int) -> float:
    return (_mix(_mix(seed) ^ position) >> 11) / 2**53


def next_token(sequence: Sequence, position: int) -> Draw:
    """Draws the token that follows `position`."""
    rules, tokens = sequence.rules, sequence.token_ids
    if position + 1 < len(tokens):
        tokens = tokens[: position + 1]
    mask = matcher.mask_after(tokens) if (matcher := sequence.matcher) else None
    is_early = len(tokens) < rules.min_length and not (matcher and matcher.is_complete)
    banned = list(rules.early_banned_ids) if is_early else []
    for word in rules.bad_words:
        start = len(tokens) - len(word) + 1
        if start >= rules.prompt_length and tuple(tokens[start:]) == word[:-1]:
            banned.append(word[-1])
    place = uniform(rules.seed, len(tokens))
    return Draw(rules.sampling, place, tokens, rules.prompt_length, banned, rules.logprobs, mask=mask)


def prompt_token(sequence: Sequence, position: int) -> Draw:
    """Scores the token that follows `position`."""
    return Draw(_UNUSED, logprobs=sequence.rules.prompt_logprobs, given_token_id=sequence.token_ids[position + 1])
