"""Where an engine's sequences are computed."""

import select
from collections.abc import Callable
from typing import Protocol, TypeAlias

from outlast.engine.journal import Journal
from outlast.engine.stats import StatsCollector
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.settings import Settings

Post: TypeAlias = Callable[[Callable[[], None]], None]
"""Has the supervisor's thread run a function. Any thread may call it."""


class Executor(Protocol):
    """A worker of this process, or replicas on a cluster. Its methods belong to the supervisor's thread."""

    journal: Journal
    max_sequences: int  # that run together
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
        """Registers what it waits for, and gives the time of its next look."""

    def receive(self) -> None: ...

    def send(self) -> None: ...

    def recover(self, error: BaseException) -> None:
        """From an unexpected error on the supervisor's thread."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child, which must keep nothing of ours alive."""


StartExecutor: TypeAlias = Callable[[Settings, StatsCollector, Post], Executor]
