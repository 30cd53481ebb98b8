"""Parses one reply into reasoning, content and tool calls, either whole or streamed."""

from msgspec import Struct

from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.abilities import Abilities
from outlast.frontend.grammar import lark
from outlast.frontend.replies import formats
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Format, Marked, Openers
from outlast.frontend.replies.formats.harmony import Harmony, read_messages
from outlast.frontend.replies.thought import read_first_thought, read_thought
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.replies.transcript import Block, Change, Event, Kind, Transcript
from outlast.frontend.thinking import HARMONY, THINK, Tags, Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer

_RESPONSE_TAGS = ("<response>", "</response>")  # which Granite 3.3 puts around the answer that follows its reasoning


class ReplyFormat(Struct, frozen=True):
    """What the reply to a conversation may hold beside its content: reasoning and tool calls."""

    thinking: Thinking = Thinking.OFF
    tags: Tags = THINK
    tool_use: ToolUse | None = None
    tool_parser: str = "hermes"
    template_markers: tuple[str, ...] = ()  # those of the parser's markers that the chat template writes
    second_parser: str | None = None  # for a model that is shown one format of calls and was trained on another
    answer_tags: tuple[str, ...] = ()
    is_constrained: bool = False  # by a grammar, if only that of the answer

    @classmethod
    def of(
        cls, thinking: Thinking, tags: Tags, use: ToolUse | None, template: str, can: Abilities, parser: str | None
    ) -> "ReplyFormat":
        answer_tags = _RESPONSE_TAGS if "".join(_RESPONSE_TAGS) in template else ()
        if not use:
            return cls(thinking, tags, answer_tags=answer_tags)
        if not ((parser := parser or formats.name_for(template, can)) or use.is_required):
            raise InvalidInputError(
                "The chat template writes tool calls in a format that Outlast does not know. Start the server with "
                f"--tool-call-parser ({', '.join(formats.BY_NAME)}), or force a call with tool_choice.",
                "tools",
            )
        markers = formats.BY_NAME[parser := parser or "hermes"].markers
        in_template = tuple(marker for marker in markers if marker in template)
        second = formats.second_name_for(template, can, parser)
        return cls(thinking, tags, use, parser, in_template, second, answer_tags)

    def call_format(self) -> Format | None:
        return formats.BY_NAME[self.tool_parser](self.tool_use, self.template_markers) if self.tool_use else None

    @property
    def has_grammar(self) -> bool:
        return self.is_constrained or bool(self.tool_use and self.tool_use.is_enforced)

    def openers(self) -> Openers:
        """Returns each text that opens a call, with the format that reads it."""
        if not isinstance(form := self.call_format(), Marked):
            return {}
        if self.has_grammar:  # a call with any other opening has escaped the grammar
            return {form.opener: form}
        second = formats.BY_NAME[self.second_parser](form.use) if self.second_parser else None
        forms = (second, form) if isinstance(second, Marked) else (form,)
        return {opener: each for each in forms for opener in (each.opener, *each.other_openers)}

    def marker_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The control tokens that the parser must see in the text."""
        markers = [*self.answer_tags, *(self.tags.markers if self.tags.recurs or self.thinking != Thinking.OFF else ())]
        markers += [
            marker for form in (self.call_format(), *self.openers().values()) if form for marker in form.markers
        ]
        return frozenset(token_id for token_id in map(tokenizer.marker_id, markers) if token_id is not None)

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
        self._cursor = Cursor()
        self.tool_use = use = expected.tool_use
        is_parallel = not use or use.is_parallel
        self._out = Transcript(may_call=bool(use), is_parallel=is_parallel, keeps_reasoning=keeps_reasoning)
        self.blocks = self._out.blocks
        self.complete: set[Block] = set()  # the blocks that the model itself has ended
        self._reading = self._read(expected)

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
        self._cursor.is_cut_short = finish_reason not in (None, "stop")
        return events + self.feed("", last=True) if self._cursor.is_cut_short else events

    def feed(self, text: str, *, last: bool) -> list[Event]:
        self._cursor.feed(text, last=last)
        next(self._reading, None)
        return self._out.take_events()

    def _read(self, expected: ReplyFormat) -> Reading[None]:
        cursor, out, form = self._cursor, self._out, expected.call_format()
        drafted = {} if expected.has_grammar else expected.openers()  # no grammar checks a call in the reasoning
        has_thought = yield from read_first_thought(cursor, out, expected.thinking, expected.tags, drafted)
        if isinstance(form, Harmony) or (expected.tags == HARMONY and not form):
            yield from read_messages(cursor, out, form)
        else:
            if isinstance(form, Marked):
                yield from form.read_start(cursor, out)
            yield from self._read_answer(expected, expected.answer_tags if has_thought else ())
        out.end(is_cut_short=cursor.is_cut_short)

    def _read_answer(self, expected: ReplyFormat, dropped: tuple[str, ...]) -> Reading[None]:
        cursor, out, tags, openers = self._cursor, self._out, expected.tags, expected.openers()
        # What a grammar lets through is the answer, even where it spells a tag.
        markers = () if expected.has_grammar else (*dropped, *((tags.open, tags.close) if tags.recurs else ()))
        cursor.emit_pending(out.text)
        while marker := (yield from cursor.until(*openers, *markers, sink=out.text)):
            if marker in openers:
                yield from openers[marker].read_calls(cursor, out, marker)
                cursor.emit_pending(out.text)
            elif marker == tags.open:
                yield from cursor.accept(tags.label.rstrip())
                yield from read_thought(cursor, out, tags, openers)
            cursor.discard_pending()
