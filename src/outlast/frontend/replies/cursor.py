"""Incremental parsing of text that arrives in chunks.

A parser is a generator that yields when it needs more text, so its result cannot depend on the chunk boundaries.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Sink: TypeAlias = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")
_STRUCTURE = re.compile(r'["{}\[\]<]')
_END_OF_STRING = re.compile(r'["\\]')
_END_OF_SCALAR = re.compile(r"[\s,}\]<]")


class Cursor:
    """A read position. Text that is read without a sink is pending until it is discarded or emitted."""

    def __init__(self) -> None:
        self._text, self._at, self._is_whole = "", 0, False
        self._pending: list[str] = []
        self._record: list[str] | None = None
        self.is_cut_short = False  # the text ends at a limit, and not because the model has finished

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._is_whole = self._text[self._at :] + text, 0, last

    def discard_pending(self) -> None:
        self._pending.clear()

    def emit_pending(self, sink: Sink) -> None:
        sink("".join(self._pending))
        self.discard_pending()

    def peek(self) -> Reading[str]:
        """Returns the next character, or an empty string at the end."""
        while self._at == len(self._text) and not self._is_whole:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Reading[str | None]:
        """Returns the first of the literals that comes next, without consuming it."""
        for literal in literals:
            while self._may_become(literal, self._at):
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return None

    def accept(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)) is not None:
            self._take(self._at + len(literal))
        return found

    def skip_spaces(self) -> Reading[str]:
        """Skips whitespace, and returns the next character without consuming it."""
        return (yield from self._up_to(_NOT_SPACE, None))

    def expect(self, literal: str) -> Reading[bool]:
        """Skips whitespace, and consumes `literal` if it comes next."""
        yield from self.skip_spaces()
        return (yield from self.accept(literal))

    def before(self, *markers: str, sink: Sink | None = None) -> Reading[str | None]:
        """Sends `sink` the text up to the first marker or the end. Returns the marker, without consuming it."""
        starts = re.compile("|".join(sorted({re.escape(marker[0]) for marker in markers})) or "(?!)")
        while (yield from self._up_to(starts, sink)):
            if marker := (yield from self.sees(*markers)):
                return marker
            self._take(self._at + 1, sink)
        return None

    def until(self, *markers: str, sink: Sink | None = None) -> Reading[str | None]:
        """As `before`, and then consumes the marker, which is left pending."""
        if marker := (yield from self.before(*markers, sink=sink)):
            self._take(self._at + len(marker))
        return marker

    def word(self, ending: re.Pattern[str]) -> Reading[str]:
        """Skips whitespace, and returns the text up to the first character that matches `ending`."""
        yield from self.skip_spaces()
        first = len(self._pending)
        yield from self._up_to(ending, None)
        return "".join(self._pending[first:])

    def recorded(self, reading: Reading[object]) -> Reading[str]:
        """Runs a parser over this cursor, and returns the text that it consumed."""
        self._record = record = list[str]()
        yield from reading
        self._record = None
        return "".join(record)

    def word_before(self, *markers: str) -> Reading[tuple[str, str | None]]:
        first = len(self._pending)
        marker = yield from self.until(*markers)
        return "".join(self._pending[first:]).removesuffix(marker or "").strip(), marker

    def json_text(self) -> Reading[str]:
        yield from self.skip_spaces()
        first = len(self._pending)
        yield from self.json_value()
        return "".join(self._pending[first:])

    def json_value(self, sink: Sink | None = None) -> Reading[None]:
        """Consumes one JSON value without validating it. A tag ends a value whose brackets were left open."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self._up_to(_END_OF_SCALAR, sink)
            return
        depth = 0
        while (character := (yield from self._up_to(_STRUCTURE, sink))) not in ("", "<"):
            self._take(self._at + 1, sink)
            if character == '"':
                yield from self._rest_of_string(sink)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return

    def _rest_of_string(self, sink: Sink | None) -> Reading[None]:
        while character := (yield from self._up_to(_END_OF_STRING, sink)):
            self._take(self._at + 1, sink)
            if character == '"' or not (yield from self.peek()):
                return
            self._take(self._at + 1, sink)

    def _up_to(self, character: re.Pattern[str], sink: Sink | None) -> Reading[str]:
        while not (match := character.search(self._text, self._at)):
            self._take(len(self._text), sink)
            if self._is_whole:
                return ""
            yield
        self._take(match.start(), sink)
        return match[0]

    def _may_become(self, literal: str, at: int) -> bool:
        return not self._is_whole and len(self._text) - at < len(literal) and literal.startswith(self._text[at:])

    def _take(self, end: int, sink: Sink | None = None) -> None:
        if end > self._at:
            (sink or self._pending.append)(taken := self._text[self._at : end])
            if self._record is not None:
                self._record.append(taken)
            self._at = end
