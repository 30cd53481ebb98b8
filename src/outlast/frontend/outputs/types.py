"""What callers get back, with vLLM's fields. A caller may change an output and its lists.

Only the logprobs of a position are shared, between the cumulative outputs of one request.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # None for a token that is scored only because logprob_token_ids names it
    decoded_token: str | None = None


PositionLogprobs: TypeAlias = dict[int, Logprob]
"""The chosen token first, then the most likely ones, best first."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: Any = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """A request's timestamps, in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    lora_request: Any = None
    num_cached_tokens: int | None = None


@dataclass
class BeamSearchSequence:
    tokens: list[int]
    logprobs: list[PositionLogprobs]
    cum_logprob: float
    text: str
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first."""
