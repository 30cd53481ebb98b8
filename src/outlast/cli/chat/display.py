"""Where a chat's answers and notes go, and the plain form of that for pipes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Protocol

from outlast.cli.chat.model import Delta
from outlast.cli.controls import without_controls


class Display(Protocol):
    def answering(self) -> contextlib.AbstractContextManager[Callable[[Delta], None]]:
        """Gives the function that shows each delta of one answer."""

    def note(self, text: str) -> None:
        """Shows an error, a warning or what a command was asked for."""

    def status(self, text: str) -> None:
        """Shows what only a person who watches needs."""


class PlainDisplay:
    """Writes each answer to stdout as the model wrote it, and all else to stderr."""

    @contextlib.contextmanager
    def answering(self) -> Iterator[Callable[[Delta], None]]:
        has_begun = is_reasoning = False

        def show(delta: Delta) -> None:
            nonlocal has_begun, is_reasoning
            has_begun, is_reasoning = True, is_reasoning or bool(delta.reasoning)
            print(without_controls(delta.reasoning), end="", file=sys.stderr, flush=True)
            if is_reasoning and (delta.text or delta.finish_reason):
                is_reasoning = False
                print(file=sys.stderr)
            print(without_controls(delta.text), end="", flush=True)

        try:
            yield show
        finally:
            if has_begun:
                print(flush=True)

    def note(self, text: str) -> None:
        print(without_controls(text), file=sys.stderr)

    def status(self, text: str) -> None:
        pass
