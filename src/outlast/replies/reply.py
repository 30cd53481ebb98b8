"""Reads one reply, whole or as it comes."""

from dataclasses import dataclass

from outlast.common.errors import InvalidInputError
from outlast.inputs import lark
from outlast.inputs.chat import Chat
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import RuleBook
from outlast.inputs.thinking import HARMONY, THINK, Tags, Thinking
from outlast.inputs.tokenizer import Tokenizer
from outlast.replies import formats
from outlast.replies.cursor import Cursor, Reading
from outlast.replies.formats.base import Format
from outlast.replies.formats.harmony import read_messages
from outlast.replies.tools import ToolUse
from outlast.replies.transcript import Block, Event, Kind, Transcript


@dataclass(frozen=True)
class Expectation:
    """What the reply to a rendered conversation may hold beside its content."""

    thinking: Thinking = Thinking.OFF
    format: Format | None = None
    tags: Tags = THINK

    @classmethod
    def of(
        cls, chat: Chat, prompt: Prompt, book: RuleBook, use: ToolUse | None = None, parser: str | None = None
    ) -> "Expectation":
        template, tags = chat.template_for(book.tokenizer), book.tokenizer.thinking_tags
        return cls(book.opening(chat, prompt).thinking, _format(use, template, parser) if use else None, tags)

    def marker_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        markers = () if self.thinking is Thinking.OFF and self.tags is not HARMONY else self.tags.markers
        found = map(tokenizer.marker_id, [*markers, *(self.format.markers if self.format else ())])
        return frozenset(token_id for token_id in found if token_id is not None)

    def grammar(self, tokenizer: Tokenizer, answer: str | None) -> str | None:
        """In Lark, for what follows the reasoning. `answer` constrains a reply that makes no call."""
        if not self.format or not (answer or self.format.use.is_enforced):
            return answer
        rules = lark.Rules(tokenizer)
        calls = rules.define("calls", self.format.calls(rules, self.format.use.enforced_schemas()))
        if self.format.use.is_required:
            return rules.start_at(self.format.only_calls(rules, calls))
        if answer:
            answered = f"{self.format.before_answer(rules)} %lark {{\n{answer}\n}}"
            return rules.start_at(f"{self.format.only_calls(rules, calls)} | {answered}")
        return rules.start_at(self.format.text_or_calls(rules, calls))


def _format(use: ToolUse, template: str, parser: str | None) -> Format:
    kind = formats.BY_NAME[parser] if parser else formats.of_template(template)
    if not (kind or use.is_required):
        raise InvalidInputError(
            "The chat template writes tool calls in a format that Outlast does not know. Start the server with "
            f"--tool-call-parser ({', '.join(formats.BY_NAME)}), or force a call with tool_choice.",
            "tools",
        )
    return (kind or formats.BY_NAME["hermes"])(use, template)


class Reply:
    def __init__(self, expected: Expectation, *, keeps_reasoning: bool = True) -> None:
        self._cursor, self._format = Cursor(), expected.format
        is_parallel = not self._format or self._format.use.is_parallel
        self._out = Transcript(
            may_call=self._format is not None, is_parallel=is_parallel, keeps_reasoning=keeps_reasoning
        )
        self._reading = self._read(expected.thinking, expected.tags)

    @classmethod
    def whole(cls, expected: Expectation, text: str) -> "Reply":
        reply = cls(expected)
        reply.feed(text, last=True)
        return reply

    @property
    def blocks(self) -> list[Block]:
        return self._out.blocks

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def has_reasoned(self) -> bool:
        return self._out.has_reasoned

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def feed(self, text: str, *, last: bool) -> list[Event]:
        self._cursor.feed(text, last=last)
        next(self._reading, None)
        return self._out.take_events()

    def _read(self, state: Thinking, tags: Tags) -> Reading[None]:
        cursor, out = self._cursor, self._out
        opened = state is not Thinking.OFF and tags is not HARMONY and (yield from cursor.expect(tags.open))
        if opened:
            yield from cursor.accept(tags.label)
        if opened or state is Thinking.BEGUN:
            yield from cursor.until(tags.close, sink=out.reasoning)
            out.end_block()
            for character in tags.gap:
                yield from cursor.accept(character)
            cursor.settle()
        if self._format:
            yield from self._format.read(cursor, out)
        elif tags is HARMONY:
            yield from read_messages(cursor, out)
        else:
            cursor.give_back(out.text)
            yield from cursor.until(sink=out.text)
        out.end()
