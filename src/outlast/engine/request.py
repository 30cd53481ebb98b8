"""A request as the engine holds it, from arrival to its last output."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from outlast.common.messages import Update
from outlast.common.rules import Rules
from outlast.common.sampling_params import SamplingParams
from outlast.common.share import Share
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import Terms
from outlast.outputs.choice import Choice, Wording
from outlast.outputs.types import PositionLogprobs, RequestMetrics


@dataclass(eq=False, slots=True)
class Branch:
    """One sequence for the worker: the request's prompt, then `token_ids`."""

    rules: Rules
    token_ids: list[int] = field(default_factory=list)


class Search(Protocol):
    """How a request fans out into branches, and how their tokens become its choices."""

    choices: list[Choice]

    def next_round(self) -> list[Branch]:
        """Asked whenever none of its branches is open. No branches means that the request is done."""

    def take(self, branch: Branch, update: Update) -> bool:
        """True ends the branch, even if the worker would go on."""

    def abort(self) -> None: ...


@dataclass(eq=False, slots=True)
class Job:
    """What preparing a request adds to it."""

    prompt_token_ids: list[int]
    wording: Wording
    search: Search
    prompt_logprobs: list[PositionLogprobs | None] = field(default_factory=lambda: [None])
    cached_tokens: int | None = None

    @property
    def awaits_prompt_logprobs(self) -> bool:
        wanted = self.wording.params.prompt_logprobs is not None
        return wanted and len(self.prompt_logprobs) < len(self.prompt_token_ids)

    def note(self, update: Update) -> None:
        """Keeps what the update says of the prompt."""
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
        for score in update.prompt_scores:
            token_id = self.prompt_token_ids[len(self.prompt_logprobs)]
            self.prompt_logprobs.append(self.wording.logprobs(token_id, score))


@dataclass(eq=False, slots=True)
class Request:
    """Until it is prepared it holds only what the caller gave. After submission only the journal writes to it."""

    request_id: str
    prompt: Prompt
    terms: Terms
    priority: int
    seed: int
    metrics: RequestMetrics
    prepared: Job | None = None  # if another engine has done that
    share: Share = field(default_factory=Share)
    job: Job | None = None
    error: Exception | None = None
    done: bool = False
    preemptions: int = 0
    waiter: asyncio.Future[None] | Callable[[], None] | None = None  # the reader's to set

    @property
    def params(self) -> SamplingParams:
        return self.terms.params
