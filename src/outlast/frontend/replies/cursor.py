"""Reads text that arrives in pieces, as if it were all there.

A reader is a generator that yields when it must see more. So what it does cannot depend on where the pieces end.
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
    """What is read without a sink is loose: it stays here until it is either settled or given back."""

    def __init__(self) -> None:
        self._text, self._at, self._is_whole = "", 0, False
        self._loose: list[str] = []

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._is_whole = self._text[self._at :] + text, 0, last

    def settle(self) -> None:
        self._loose.clear()

    def give_back(self, sink: Sink) -> None:
        sink("".join(self._loose))
        self.settle()

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._is_whole:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Reading[bool]:
        while self._may_become(literal, self._at):
            yield
        if found := self._text.startswith(literal, self._at):
            self._take(self._at + len(literal))
        return found

    def skip_spaces(self) -> Reading[str]:
        """Then peeks."""
        return (yield from self._up_to(_NOT_SPACE, None))

    def expect(self, literal: str) -> Reading[bool]:
        """After any spaces."""
        yield from self.skip_spaces()
        return (yield from self.accept(literal))

    def until(self, *markers: str, sink: Sink | None = None) -> Reading[str | None]:
        """Passes on what comes before the first marker, or before the end. The marker is loose, and is returned."""
        starts = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        while (yield from self._up_to(starts, sink)):
            for marker in markers:
                if (yield from self.accept(marker)):
                    return marker
            self._take(self._at + 1, sink)
        return None

    def word_before(self, *markers: str) -> Reading[tuple[str, str | None]]:
        first = len(self._loose)
        marker = yield from self.until(*markers)
        return "".join(self._loose[first:]).removesuffix(marker or "").strip(), marker

    def json_text(self) -> Reading[str]:
        yield from self.skip_spaces()
        first = len(self._loose)
        yield from self.json_value()
        return "".join(self._loose[first:])

    def json_value(self, sink: Sink | None = None) -> Reading[None]:
        """Finds its end, and checks nothing. A tag ends one whose brackets were left open."""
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
            (sink or self._loose.append)(self._text[self._at : end])
            self._at = end
