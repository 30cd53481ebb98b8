"""The journal's record of a request, from its arrival to its last output."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from outlast.engine.search import Search
from outlast.frontend.outputs.types import RequestMetrics
from outlast.frontend.request import PreparedRequest, Prompt
from outlast.frontend.sampling_params import SamplingParams


@dataclass(eq=False, slots=True)
class Request:
    """After submission only the journal writes to it, and readers set `waiter`."""

    input: PreparedRequest | Prompt  # a prompt waits as the caller gave it, until the worker will soon have room
    params: SamplingParams | None  # of a prompt that is not yet prepared
    new_search: Callable[[PreparedRequest], Search]
    metrics: RequestMetrics
    search: Search | None = None  # once it runs
    error: Exception | None = None
    done: bool = False
    preemptions: int = 0
    waiter: asyncio.Future[None] | Callable[[], None] | None = None
