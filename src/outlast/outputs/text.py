"""Builds text that only grows: whole characters only, and nothing that a stop string may yet claim."""

import bisect
import codecs
from collections.abc import Iterable

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopStrings:
    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(set(strings))

    def first_match(self, text: str, new_from: int) -> tuple[int, str] | None:
        """The start of the stop that ends first past `new_from`, and the stop. The longer wins a tie."""
        found = [
            (start + len(stop), start, stop)
            for stop in self._sorted
            if (start := text.find(stop, max(0, new_from - len(stop) + 1))) >= 0
        ]
        return min(found)[1:] if found else None

    def undecided_from(self, text: str) -> int:
        """The start of the longest suffix that more text could turn into a stop."""
        for start in range(len(text) if self._sorted else 0):
            suffix = text[start:]
            at = bisect.bisect_right(self._sorted, suffix)
            if at < len(self._sorted) and self._sorted[at].startswith(suffix):
                return start
        return len(text)


class TextStream:
    def __init__(self, stops: StopStrings, *, include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._decoder = _Utf8Decoder("replace")
        self._undecided = ""

    def push(self, data: bytes, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text to release, and the stop string that ends the stream, if any."""
        seen = len(self._undecided)
        text = self._undecided + self._decoder.decode(data)
        if may_stop and (match := self._stops.first_match(text, seen)):
            start, stop = match
            self._undecided = ""
            return text[seen : start + len(stop)] if self._include_stop else text[:start], stop
        decided = self._stops.undecided_from(text)
        self._undecided = text[decided:]
        return text[seen:] if self._include_stop else text[:decided], None

    def flush(self) -> str:
        """What was held back for a stop that never came. An unfinished character is dropped."""
        held, self._undecided = self._undecided, ""
        return "" if self._include_stop else held
