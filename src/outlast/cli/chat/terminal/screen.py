"""Draws an answer on the terminal while it arrives."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.text import Text

from outlast.cli.chat.model import Delta
from outlast.cli.chat.terminal.markdown import Lines, MarkdownLines
from outlast.cli.controls import without_controls
from outlast.common.logs import logger

_FRAME_S = 1 / 15  # drawing takes its time from the cores that run the model
_ERASE_ROW, _UP, _WRAP_OFF, _WRAP_ON = "\r\x1b[2K", "\x1b[A", "\x1b[?7l", "\x1b[?7h"


class Screen:
    def __init__(self) -> None:
        self._console = Console()

    @contextlib.contextmanager
    def answering(self) -> Iterator[Callable[[Delta], None]]:
        """A thread does all the drawing, so Ctrl-C never lands in the middle of it."""
        painter = Painter(self._console)
        logger.addFilter(painter.take_record)
        with ThreadPoolExecutor(1, "outlast-screen") as thread:
            painted = thread.submit(painter.run)
            try:
                yield painter.arrived.put
            finally:
                painter.has_ended.set()
                logger.removeFilter(painter.take_record)
                painted.result()

    def note(self, text: str) -> None:
        self._print(text, "")

    def status(self, text: str) -> None:
        self._print(text, "dim")

    def _print(self, text: str, style: str) -> None:
        rows = Lines(self._console, style).feed(without_controls(text) + "\n")
        print("\n".join(_encode(self._console, row) for row in rows), flush=True)


class Painter:
    """Prints finished rows once, and below them redraws a draft that always fits on the screen."""

    def __init__(self, console: Console) -> None:
        self.arrived: queue.SimpleQueue[Delta | logging.LogRecord] = queue.SimpleQueue()
        self.has_ended = threading.Event()
        self._console, self._spinner = console, Spinner("dots", style="dim")
        self._reasoning, self._answer = Lines(console, "dim italic"), MarkdownLines(console)
        self._current: Lines | None = None
        self._draft_rows = 0

    def take_record(self, record: logging.LogRecord) -> bool:
        """Prints a log line with the finished rows. Written by its handler, it would land in the draft."""
        self.arrived.put(record)
        return False

    def run(self) -> None:
        while not self.has_ended.wait(_FRAME_S) and threading.main_thread().is_alive():
            self.paint()
        self.finish()

    def paint(self) -> None:
        if not (self._current and self.arrived.empty()):
            self._draw(self._take_arrived(), self._draft())

    def finish(self) -> None:
        self._draw(self._take_arrived() + (self._current.finish() if self._current else []), [])

    def _take_arrived(self) -> list[Text]:
        rows = []
        for each in (self.arrived.get() for _ in range(self.arrived.qsize())):
            if isinstance(each, logging.LogRecord):
                rows.append(Text(f"{each.levelname} {each.getMessage()}", "dim"))
            else:
                rows += self._feed(self._reasoning, each.reasoning) + self._feed(self._answer, each.text)
        return rows

    def _feed(self, lines: Lines, text: str) -> list[Text]:
        text = without_controls(text if lines is self._current else text.lstrip("\n"))
        if not text:
            return []
        rows = []
        if lines is not self._current:
            rows += [*self._current.finish(), Text()] if self._current else []
            rows += [Text("Thinking", "dim bold")] if lines is self._reasoning else []
            self._current = lines
        return rows + lines.feed(text)

    def _draft(self) -> list[Text]:
        if not self._current:
            return [Text(str(self._spinner.render(time.monotonic())), "dim")]
        width, height = self._console.size
        rows = [row for line in self._current.draft() for row in line.wrap(self._console, width, overflow="fold")]
        return rows[-max(height - 1, 1) :]

    def _draw(self, finished: list[Text], draft: list[Text]) -> None:
        erasing = _ERASE_ROW + (_UP + _ERASE_ROW) * (self._draft_rows - 1)
        printed = "".join(f"{_encode(self._console, row)}\n" for row in finished)
        drafted = "\n".join(_encode(self._console, row) for row in draft)
        # A terminal may count an emoji's width differently, and a row that it wrapped would escape the next erasing.
        sys.stdout.write(erasing + printed + _WRAP_OFF + drafted + _WRAP_ON)
        sys.stdout.flush()
        self._draft_rows = len(draft)


def _encode(console: Console, row: Text) -> str:
    """A row with its colors. Controls are dropped again here, since Markdown decodes entities and addresses."""
    segments = Segment.apply_style(row.render(console), console.get_style(row.style))
    with console.capture() as captured:
        console.print(Segments(Segment(without_controls(text), style) for text, style, _ in segments), crop=False)
    return captured.get()
