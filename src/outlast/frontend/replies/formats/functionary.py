""">>>all or >>>NAME on a line, and then text or JSON, as Functionary 3.2 writes it. The prompt has the first >>>."""

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import END_OF_NAME, Marked, Schemas, arguments_of
from outlast.frontend.replies.transcript import Transcript

_TO_ALL = "all\n"


class Functionary32(Marked):
    template_hints = ("<|start_header_id|>", ">>>all")
    markers = (">>>",)

    def read_start(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        yield from self.read_calls(cursor, out, "")

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        if (yield from cursor.accept(_TO_ALL)):
            cursor.discard_pending()
            return
        name = yield from cursor.word(END_OF_NAME)
        if name in self.use.tools and (yield from cursor.skip_spaces()) == "{":  # Python's prompt is the same sign
            cursor.discard_pending()
            out.call(name, self.new_id())
            yield from cursor.json_value(out.arguments)

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        named = (f'{lark.literal(name)} "\\n" {arguments_of(each)}' for name, each in schemas.items())
        return self.repeated(rules.define("call", lark.one_of(named)), rules.marker(self.opener))

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return calls

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{self.before_answer(rules)} ({super().text_or_calls(rules, calls)}) | {calls}"

    def before_answer(self, rules: lark.Builder) -> str:
        return lark.literal(_TO_ALL)
