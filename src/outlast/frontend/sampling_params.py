"""`SamplingParams`, with vLLM's fields and defaults."""

import copy
import enum
import math
import re
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Literal, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored, warn_once
from outlast.frontend.structured import StructuredOutputsParams

MAX_CHOICES = 1024
MAX_BEAM_WIDTH = 128
MAX_STRINGS = 1024  # stop strings, or bad words
MAX_STRING_LENGTH = 1024
MAX_TOKEN_IDS = 1 << 19  # in any one list: more than any vocabulary
MAX_LOGPROB_TOKEN_IDS = 256
FLOAT_FIELDS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_DECIMAL = re.compile(r"-?\d{1,19}")

# These fields exist so that setting one raises an error. Each value completes "Outlast has no".
UNSUPPORTED = {
    "logits_processors": "way to replay a caller's function in a new worker",
    "watermarking": "watermarks",
    "prompt_logprob_token_ids": "scores for chosen tokens within a prompt. Use prompt_logprobs",
    "trace_decode_token_ids": "replay of a given answer. Score it as a prompt, with prompt_logprobs",
}
IGNORED = ("flat_logprobs", "output_text_buffer_length", "routed_experts_prompt_start")


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are `min_count` copies of one pattern. It is off by default."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        self.max_pattern_size = checks.integer("max_pattern_size", self.max_pattern_size, 0, 2**63 - 1)
        self.min_pattern_size = checks.integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        self.min_count = checks.integer("min_count", self.min_count, 2 if self.max_pattern_size else 0, 2**63 - 1)


@dataclass
class SamplingParams:
    """How to generate. Fields may be assigned later: the engine checks and copies them when a request arrives."""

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
    truncate_prompt_tokens: int | None = None
    spaces_between_special_tokens: bool = True  # no space is ever added, as with vLLM's fast tokenizers
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    skip_clone: bool = False  # a hint that copying is not needed; the copy is cheap, and always made
    extra_args: dict[str, Any] | None = None
    logits_processors: list[Any] | None = None  # refused: see UNSUPPORTED
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # its older name
    truncation_side: Literal["left", "right"] | None = None  # the end that is cut; None means left
    logprob_token_ids: list[int] | None = None  # scored at each position, in place of the most likely
    prompt_logprob_start: int | None = None  # the prompt's tokens up to this index get no logprobs
    thinking_token_budget: int | None = None  # the reasoning is closed after this many tokens
    repetition_detection: RepetitionDetectionParams | None = None
    stream_interval: int | None = None  # the fewest tokens between two outputs, but for the first and the last
    skip_reading_prefix_cache: bool | None = None
    penalty_window: int | None = None  # as llama.cpp's repeat_last_n: penalties count only this many last tokens
    # See UNSUPPORTED and IGNORED.
    watermarking: bool | None = None
    prompt_logprob_token_ids: Any = None
    trace_decode_token_ids: list[int] | None = None
    flat_logprobs: bool = False
    output_text_buffer_length: int = 0
    routed_experts_prompt_start: int = 0

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Treats None as the default, except that `max_tokens=None` runs to the end of the context."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    @property
    def width(self) -> int:
        """The number of sequences that run, of which `n` are returned."""
        return self.best_of or self.n

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        return self.structured_outputs or self.guided_decoding

    @property
    def num_logprobs(self) -> int | None:
        """How many tokens are scored beside each sampled one."""
        return len(self.logprob_token_ids) if self.logprob_token_ids else self.logprobs

    def clone(self) -> Self:
        """Returns a checked copy that shares no list with the original."""
        copied = copy.copy(self)
        copied.__post_init__()
        return copied

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_search()
        self._check_ending()
        self._check_token_lists()
        self._check_logprobs()
        self._check_unused()
        for name in ("stream_interval", "penalty_window"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, count, 1, 2**63 - 1))
        if not isinstance(self.output_kind, RequestOutputKind):
            self.output_kind = RequestOutputKind(checks.integer("output_kind", self.output_kind, 0, 2))
        if (kept := self.truncate_prompt_tokens) is not None and kept != -1:
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", kept, 1)
        checks.one_of("truncation_side", self.truncation_side, (None, "left", "right"))
        for name in ("structured_outputs", "guided_decoding"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, checks.record(name, given, StructuredOutputsParams))
        if self.structured_outputs and self.guided_decoding:
            raise InvalidInputError("Give structured_outputs or guided_decoding, not both.", "guided_decoding")

    def _check_logprobs(self) -> None:
        for name, least in (("logprobs", -1), ("prompt_logprobs", -1), ("prompt_logprob_start", 0)):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, count, least))
        if self.logprob_token_ids is None:
            return
        ids = checks.token_ids("logprob_token_ids", self.logprob_token_ids, max_length=MAX_LOGPROB_TOKEN_IDS)
        self.logprob_token_ids = ids
        if ids and self.logprobs not in (None, len(ids)):
            checks.refuse("logprobs", f"None or the number of logprob_token_ids ({len(ids)})", self.logprobs)
        if ids and self.use_beam_search:
            checks.unsupported("logprob_token_ids", "scores for chosen tokens in beam search")

    def _check_unused(self) -> None:
        for name, lacking in UNSUPPORTED.items():
            if len(value) if isinstance(value := getattr(self, name), Sized) else value:
                checks.unsupported(name, lacking)
        for name in IGNORED:
            if getattr(self, name):
                warn_ignored(name)
        if self.extra_args:
            warn_once("extra_args is ignored: it is for custom logits processors.")

    def _check_distribution(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 0, low_allowed=False)
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0
        if self.seed is not None:
            seed = checks.integer("seed", self.seed)
            self.seed = None if seed == -1 else seed

    def _check_search(self) -> None:
        most = MAX_BEAM_WIDTH if self.use_beam_search else MAX_CHOICES
        self.n = checks.integer("n", self.n, 1, most)
        if self.best_of is not None:
            self.best_of = checks.integer("best_of", self.best_of, self.n, most)
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -20, 20)
        checks.one_of("early_stopping", self.early_stopping, (False, True, "never"))
        if self.temperature == 0 and self.width > 1 and not self.use_beam_search:
            checks.refuse("n" if self.n > 1 else "best_of", "1 when using greedy sampling (temperature 0)", self.width)

    def _check_ending(self) -> None:
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                checks.refuse("min_tokens", "at most max_tokens", self.min_tokens)
        self.stop = _strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if self.stop and not self.detokenize:
            raise InvalidInputError("stop strings need detokenize=True.", "stop")
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        if (given := self.repetition_detection) is not None:
            self.repetition_detection = checks.record("repetition_detection", given, RepetitionDetectionParams)
            if self.repetition_detection.max_pattern_size and self.use_beam_search:
                checks.unsupported("repetition_detection", "way to rank a beam that repeats itself")

    def _check_token_lists(self) -> None:
        self.bad_words = _strings("bad_words", self.bad_words)
        # Programs look up stop tokens that a tokenizer may lack, and pass on the None that they get.
        stop_ids = [] if self.stop_token_ids is None else checks.listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = _token_ids("stop_token_ids", [item for item in stop_ids if item is not None])
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InvalidInputError("allowed_token_ids is empty. Use None to allow all.", "allowed_token_ids")
        if self.logit_bias is not None:
            self.logit_bias = checks.mapping("logit_bias", self.logit_bias)
            # JSON has only strings for keys.
            keys = [int(k) if isinstance(k, str) and _DECIMAL.fullmatch(k) else k for k in self.logit_bias]
            ids = _token_ids("logit_bias", keys)
            biases = (checks.number("logit_bias", bias, -math.inf, math.inf) for bias in self.logit_bias.values())
            self.logit_bias = {key: max(-100.0, min(bias, 100.0)) for key, bias in zip(ids, biases, strict=True)}


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # beams are ranked by the model's own logprobs, so as in vLLM it changes nothing
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = False
    watermarking: bool | None = None
    allowed_token_ids: list[int] | None = None


def _token_ids(name: str, value: object) -> list[int]:
    return checks.token_ids(name, value, max_length=MAX_TOKEN_IDS)


def _strings(name: str, value: object) -> list[str]:
    items = [] if value is None else checks.listed(name, value, MAX_STRINGS)
    strings = [checks.text(name, item, MAX_STRING_LENGTH) for item in items]
    if "" in strings:
        raise InvalidInputError(f"{name} cannot hold an empty string.", name)
    return strings
