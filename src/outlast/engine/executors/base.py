"""The `Executor` protocol."""

import select
from collections.abc import Callable
from typing import Protocol, TypeAlias

from outlast.engine.journal import Journal
from outlast.engine.stats import StatsCollector
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.settings import Settings

Post: TypeAlias = Callable[[Callable[[], None]], None]
"""Schedules a call on the supervisor's thread. Any thread may call it."""


class Executor(Protocol):
    """Computes sequences on a local worker or on a cluster's replicas. Its methods run on the supervisor's thread."""

    journal: Journal
    max_sequences: int  # in one batch
    grammars: Grammars | None  # set once the tokenizer has loaded

    @property
    def cache_tokens(self) -> int:
        """The longest sequence that the KV cache holds."""

    @property
    def weights_digest(self) -> bytes: ...

    @property
    def has_served(self) -> bool: ...

    @property
    def error(self) -> Exception | None:
        """Why requests cannot be served just now."""

    def watch(self, poller: "select.poll") -> float | None:
        """Registers the executor's sockets, and returns the monotonic deadline for the next `receive`, if any."""

    def receive(self) -> None: ...

    def send(self) -> None: ...

    def recover(self, error: BaseException) -> None:
        """Recovers from an unexpected error on the supervisor's thread."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """Closes the descriptors that a forked child has inherited."""


StartExecutor: TypeAlias = Callable[[Settings, StatsCollector, Post], Executor]
