"""Streams text safely: whole characters only, and nothing that may yet become part of a stop string."""

import bisect
import codecs
from collections.abc import Iterable

from outlast.frontend.outputs.sections import Splitter


class StopStrings:
    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(set(strings))

    def first_match(self, text: str, new_from: int) -> tuple[int, str] | None:
        """Returns the offset and text of the stop string that ends first after `new_from`. The longer wins a tie."""
        found = [
            (start + len(stop), start, stop)
            for stop in self._sorted
            if (start := text.find(stop, max(0, new_from - len(stop) + 1))) >= 0
        ]
        return min(found)[1:] if found else None

    def undecided_from(self, text: str) -> int:
        """Returns the offset of the longest suffix that more text could turn into a stop string."""
        for start in range(len(text) if self._sorted else 0):
            suffix = text[start:]
            at = bisect.bisect_right(self._sorted, suffix)
            if at < len(self._sorted) and self._sorted[at].startswith(suffix):
                return start
        return len(text)


class TextStream:
    """Decodes UTF-8 and finds stop strings. Its fields are immutable values, so a shallow copy is independent."""

    def __init__(self, stops: StopStrings, *, include_stop: bool, splitter: Splitter | None = None) -> None:
        self._stops, self._include_stop, self._splitter = stops, include_stop, splitter
        self._unfinished, self._undecided = b"", ""

    def push(self, data: bytes, *, may_stop: bool = True, hidden: bool = False) -> tuple[str, str | None]:
        """Returns the text to release and the matched stop string, if any. `hidden` data reaches only the splitter."""
        waiting = self._unfinished + data
        text, used = codecs.utf_8_decode(waiting, "replace", False)
        self._unfinished, pieces = waiting[used:], [(text, True)]
        if self._splitter:
            self._splitter, pieces = self._splitter.split(text)
        released, stop = "", None
        for piece, is_answer in pieces:
            shown = piece.replace(data.decode(), "") if hidden else piece
            more, stop = self._search(shown, may_stop) if is_answer else (self._release_undecided() + shown, None)
            released += more
            if stop:
                self._splitter = None  # drops its held text too
                break
        return released, stop

    def flush(self) -> str:
        """Returns the text held back for a marker or a stop that never came. An unfinished character is dropped."""
        splitter, self._splitter = self._splitter, None
        text = self._search(splitter.held, splitter.in_answer)[0] if splitter else ""
        return text + self._release_undecided()

    def _search(self, more: str, may_stop: bool) -> tuple[str, str | None]:
        seen, text = len(self._undecided), self._undecided + more
        if may_stop and (match := self._stops.first_match(text, seen)):
            start, stop = match
            self._undecided = ""
            return text[seen : start + len(stop)] if self._include_stop else text[:start], stop
        decided = self._stops.undecided_from(text)
        self._undecided = text[decided:]
        return text[seen:] if self._include_stop else text[:decided], None

    def _release_undecided(self) -> str:
        held, self._undecided = self._undecided, ""
        return "" if self._include_stop else held
