"""A reply as a list of blocks, and the events by which it grows. Every protocol's response is written from these."""

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["reasoning", "text", "call"]
_MERGED_CHARACTERS = 4096  # the most that is merged into one event


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the called function; the block's text is the arguments
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(enum.Enum):
    OPENED = enum.auto()
    GREW = enum.auto()
    CLOSED = enum.auto()


class Event(NamedTuple):
    change: Change
    block: Block
    text: str = ""


class Transcript:
    """Collects blocks and events. Whitespace around reasoning and calls is dropped, as the template adds it back."""

    def __init__(self, *, may_call: bool, is_parallel: bool = True, keeps_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self._may_call, self._is_parallel = may_call, is_parallel
        self._keeps_reasoning = keeps_reasoning
        self.has_reasoned = False
        self._events: list[Event] = []
        self._open: Block | None = None
        self._held: list[str] = []  # whitespace that may turn out to be a separator
        self._has_called = False
        self._draft_text: list[str] = []
        self._draft_calls: list[Block] = []

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def reasoning(self, text: str) -> None:
        if self._draft_calls and not text.strip():
            self._draft_text.append(text)
            return
        self._return_draft_as_reasoning()
        self._reason(text if self._open else text.lstrip())

    def draft(self, text: str, calls: list[Block]) -> None:
        """Holds calls that `text` makes inside the reasoning. They count unless more reasoning or a call follows."""
        self._draft_text += [*self._held, text]
        self._draft_calls += calls
        self._held = []

    def text(self, text: str) -> None:
        if not self._may_call:
            self._write("text", text)
        else:
            follows_call = self._has_called and not (self._open and self._open.kind == "text")
            self._write_trimmed("text", text.lstrip() if follows_call else text)

    def call(self, name: str, call_id: str) -> None:
        self._return_draft_as_reasoning()
        self.end_block()
        if self._is_parallel or not self._has_called:
            self._begin(Block("call", len(self.blocks), name, call_id))
        self._has_called = True

    def arguments(self, text: str) -> None:
        if self._open:
            self._write("call", text)

    def end_block(self) -> None:
        if self._open:
            self._events.append(Event(Change.CLOSED, self._open))
        self._open, self._held = None, []

    def end(self, *, is_cut_short: bool) -> None:
        if is_cut_short:  # the model may have been about to think better of it
            self._return_draft_as_reasoning()
        calls, self._draft_calls = self._draft_calls, []
        for call in calls:
            self.call(call.name, call.call_id)
            self.arguments(call.text)
        self._write("text", "".join(self._held))
        self.end_block()

    def _return_draft_as_reasoning(self) -> None:
        if self._draft_calls:
            if self._open and self._open.kind != "reasoning":
                self.end_block()
            text, self._draft_text, self._draft_calls = "".join(self._draft_text), [], []
            self._reason(text if self.blocks else text.lstrip())

    def _reason(self, text: str) -> None:
        self.has_reasoned |= bool(text.strip())
        if self._keeps_reasoning:
            self._write_trimmed("reasoning", text)

    def _write_trimmed(self, kind: Kind, text: str) -> None:
        if kept := text.rstrip():
            held, self._held = self._held, []
            self._write(kind, "".join(held) + kept)
        self._held.append(text[len(kept) :])

    def _write(self, kind: Kind, text: str) -> None:
        if not text:
            return
        block = self._open if self._open and self._open.kind == kind else self._begin(Block(kind, len(self.blocks)))
        block.pieces.append(text)
        last = self._events[-1] if self._events else None
        if last and last.change is Change.GREW and len(last.text) < _MERGED_CHARACTERS:
            text = self._events.pop().text + text
        self._events.append(Event(Change.GREW, block, text))

    def _begin(self, block: Block) -> Block:
        self.end_block()
        self.blocks.append(block)
        self._events.append(Event(Change.OPENED, block))
        self._open = block
        return block
