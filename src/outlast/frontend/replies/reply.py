"""Parses one reply into reasoning, content and tool calls, either whole or streamed."""

from msgspec import Struct

from outlast.common.errors import InvalidInputError
from outlast.frontend.grammar import lark
from outlast.frontend.replies import formats
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Format
from outlast.frontend.replies.formats.harmony import read_messages
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.replies.transcript import Block, Change, Event, Kind, Transcript
from outlast.frontend.thinking import HARMONY, THINK, Tags, Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer


class ReplyFormat(Struct, frozen=True):
    """What the reply to a conversation may hold beside its content: reasoning and tool calls."""

    thinking: Thinking = Thinking.OFF
    tags: Tags = THINK
    tool_use: ToolUse | None = None
    tool_parser: str = "hermes"
    template_markers: tuple[str, ...] = ()  # those of the parser's markers that the chat template writes

    @classmethod
    def of(
        cls, thinking: Thinking, tags: Tags, use: ToolUse | None, template: str, parser: str | None
    ) -> "ReplyFormat":
        if not use:
            return cls(thinking, tags)
        if not ((parser := parser or formats.name_for(template)) or use.is_required):
            raise InvalidInputError(
                "The chat template writes tool calls in a format that Outlast does not know. Start the server with "
                f"--tool-call-parser ({', '.join(formats.BY_NAME)}), or force a call with tool_choice.",
                "tools",
            )
        markers = formats.BY_NAME[parser := parser or "hermes"].markers
        return cls(thinking, tags, use, parser, tuple(marker for marker in markers if marker in template))

    def call_format(self) -> Format | None:
        return formats.BY_NAME[self.tool_parser](self.tool_use, self.template_markers) if self.tool_use else None

    def marker_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The control tokens that the parser must see in the text."""
        markers = () if self.thinking is Thinking.OFF and self.tags != HARMONY else self.tags.markers
        found = map(tokenizer.marker_id, [*markers, *(calls.markers if (calls := self.call_format()) else ())])
        return frozenset(token_id for token_id in found if token_id is not None)

    def grammar(self, tokenizer: Tokenizer, answer: str | None) -> str | None:
        """The Lark grammar of the tool calls, if any is needed. `answer` constrains a reply that makes no call."""
        if not (form := self.call_format()) or not (answer or form.use.is_enforced):
            return None
        rules = lark.Builder(tokenizer)
        calls = rules.define("calls", form.calls(rules, form.use.enforced_schemas()))
        if form.use.is_required:
            return rules.start_at(form.only_calls(rules, calls))
        if answer:
            answered = f"{form.before_answer(rules)} %lark {{\n{answer}\n}}"
            return rules.start_at(f"{form.only_calls(rules, calls)} | {answered}")
        return rules.start_at(form.text_or_calls(rules, calls))


class Reply:
    def __init__(self, expected: ReplyFormat, *, keeps_reasoning: bool = True) -> None:
        self._cursor, self._format = Cursor(), expected.call_format()
        self.tool_use = use = expected.tool_use
        is_parallel = not use or use.is_parallel
        self._out = Transcript(may_call=bool(use), is_parallel=is_parallel, keeps_reasoning=keeps_reasoning)
        self.blocks = self._out.blocks
        self.complete: set[Block] = set()  # the blocks that the model itself has ended
        self._reading = self._read(expected.thinking, expected.tags)

    @classmethod
    def whole(cls, expected: ReplyFormat, text: str) -> "Reply":
        reply = cls(expected)
        reply.feed(text, last=True)
        return reply

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def has_reasoned(self) -> bool:
        return self._out.has_reasoned

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def read(self, text: str, finish_reason: str | None) -> list[Event]:
        """Parses a choice's next text. A reply that is cut short leaves its last block incomplete."""
        events = self.feed(text, last=finish_reason == "stop")
        self.complete.update(block for change, block, _ in events if change is Change.CLOSED)
        return events if finish_reason in (None, "stop") else events + self.feed("", last=True)

    def feed(self, text: str, *, last: bool) -> list[Event]:
        self._cursor.feed(text, last=last)
        next(self._reading, None)
        return self._out.take_events()

    def _read(self, state: Thinking, tags: Tags) -> Reading[None]:
        cursor, out = self._cursor, self._out
        opened = state is not Thinking.OFF and tags != HARMONY and (yield from cursor.expect(tags.open))
        if opened:
            yield from cursor.accept(tags.label)
        if opened or state is Thinking.BEGUN:
            yield from cursor.until(tags.close, sink=out.reasoning)
            out.end_block()
            for character in tags.gap:
                yield from cursor.accept(character)
            cursor.discard_pending()
        if self._format:
            yield from self._format.read(cursor, out)
        elif tags == HARMONY:
            yield from read_messages(cursor, out)
        else:
            cursor.emit_pending(out.text)
            yield from cursor.until(sink=out.text)
        out.end()
