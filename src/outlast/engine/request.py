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
    """An open request. After submission only the journal writes to it, except that readers set `waiter`."""

    input: PreparedRequest | Prompt  # a Prompt stays unprepared until the worker will soon have room
    params: SamplingParams | None  # only while `input` is an unprepared Prompt
    new_search: Callable[[PreparedRequest], Search]
    metrics: RequestMetrics
    search: Search | None = None  # set once the request is running
    error: Exception | None = None
    is_validated: bool = False  # set before `done`, and only if its answers need validation
    done: bool = False
    preemptions: int = 0
    waiter: asyncio.Future[None] | Callable[[], None] | None = None
