"""<tool_call>{"name": ..., "arguments": {...}}</tool_call>, as Hermes, Qwen2.5 and Qwen3 write it."""

from typing import ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Marked, Schemas, json_call
from outlast.frontend.replies.transcript import Transcript


class Hermes(Marked):
    template_hints: ClassVar[tuple[str, ...]] = (
        "<tool_call>",
        "</tool_call>",
        '"arguments',
    )  # others put XML between the tags
    markers = ("<tool_call>", "</tool_call>")

    def read_calls(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        if (yield from self.read_call(cursor, out)):
            yield from cursor.expect(self.markers[1])
            cursor.discard_pending()

    def read_call(self, cursor: Cursor, out: Transcript) -> Reading[bool]:
        return (yield from self.read_json_call(cursor, out))

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        opener, closer = map(rules.marker, self.markers)
        return self.repeated(f'"\\n" {self.call(rules, schemas)} "\\n" {closer}', f'"\\n" {opener}')

    def call(self, rules: lark.Builder, schemas: Schemas) -> str:
        return json_call(rules, schemas)
