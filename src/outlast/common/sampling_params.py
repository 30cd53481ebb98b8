"""`SamplingParams`, with vLLM's fields and defaults."""

import copy
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError

MAX_CHOICES = 1024
MAX_STRINGS = 1024  # stop strings, or bad words
MAX_STRING_LENGTH = 1024
MAX_TOKEN_IDS = 1 << 19  # in any one list: more than any vocabulary


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class SamplingParams:
    """Fields may be assigned after construction. The engine checks and copies them when a request arrives."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """None means the default, except that `max_tokens=None` runs to the end of the context."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """A checked copy that shares no list with this one."""
        twin = copy.copy(self)
        twin.__post_init__()
        return twin

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_ending()
        self._check_token_lists()
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, count, -1))
        if not isinstance(self.output_kind, RequestOutputKind):
            self.output_kind = RequestOutputKind(checks.integer("output_kind", self.output_kind, 0, 2))

    def _check_distribution(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_CHOICES)
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, low_allowed=False)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 0, low_allowed=False)
        if self.seed is not None:
            seed = checks.integer("seed", self.seed)
            self.seed = None if seed == -1 else seed
        if self.temperature == 0 and self.n > 1:
            checks.refuse("n", "1 when using greedy sampling (temperature 0)", self.n)

    def _check_ending(self) -> None:
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                checks.refuse("min_tokens", "at most max_tokens", self.min_tokens)
        self.stop = _strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if self.stop and not self.detokenize:
            raise InvalidInputError("stop strings need detokenize=True.", "stop")

    def _check_token_lists(self) -> None:
        self.bad_words = _strings("bad_words", self.bad_words)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InvalidInputError("allowed_token_ids is empty. Use None to allow all.", "allowed_token_ids")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                checks.refuse("logit_bias", "a mapping from token ids to numbers", self.logit_bias)
            # JSON has only strings for keys.
            keys = [int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 20 else k for k in self.logit_bias]
            ids = _token_ids("logit_bias", keys)
            biases = (checks.number("logit_bias", bias, -1e300) for bias in self.logit_bias.values())
            self.logit_bias = {key: max(-100.0, min(bias, 100.0)) for key, bias in zip(ids, biases, strict=True)}


def _token_ids(name: str, value: object) -> list[int]:
    return [] if value is None else checks.token_ids(name, value, max_length=MAX_TOKEN_IDS)


def _strings(name: str, value: object) -> list[str]:
    items = [] if value is None else checks.listed(name, value, MAX_STRINGS)
    strings = [checks.text(name, item, MAX_STRING_LENGTH) for item in items]
    if "" in strings:
        raise InvalidInputError(f"{name} cannot hold an empty string.", name)
    return strings
