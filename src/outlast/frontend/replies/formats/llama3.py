"""{"name": ..., "parameters": {...}}; {...}, as the whole reply, or after <|python_tag|>."""

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Marked, Schemas, json_call
from outlast.frontend.replies.transcript import Transcript


class Llama3(Marked):
    template_hints = ("<|start_header_id|>", '"parameters"')
    markers = ("<|python_tag|>",)

    def read(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        yield from self.read_calls(cursor, out)
        yield from super().read(cursor, out)

    def read_calls(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        while (yield from self.read_json_call(cursor, out)):
            yield from cursor.expect(";")
            cursor.discard_pending()

    def is_name(self, name: object) -> bool:
        """With no marker, only the name tells a call from an answer in JSON."""
        return isinstance(name, str) and name in self.use.tools

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        return self.repeated(json_call(rules, schemas, "parameters"), '"; "')

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{rules.marker(self.markers[0])}? {calls}"

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        text = rules.define("TEXT", rf"~/(?s:\s*\{{.*)/ & {lark.text_without(*self.markers)}")
        return f"{text} | {self.only_calls(rules, calls)}"
