"""DeepSeek's calls: a section in which each call is a name and JSON between tokens of their own."""

from typing import ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import END_OF_NAME, Marked, Schemas, arguments_of
from outlast.frontend.replies.transcript import Transcript

_SECTION, _SECTION_END, _CALL, _CALL_END, _SEPARATOR = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_FENCE = "```"


class DeepSeekV31(Marked):
    """NAME, the separator and JSON. The parser reads the older form too."""

    template_hints: ClassVar[tuple[str, ...]] = (_SECTION, _SEPARATOR)
    markers = (_SECTION, _SECTION_END, _CALL, _CALL_END, _SEPARATOR)
    other_openers = (_CALL,)
    around_name = ("", _SEPARATOR)
    after_arguments = ""

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        goes_on = opener == _CALL or (yield from cursor.expect(_CALL))
        while goes_on:
            name = yield from cursor.word(END_OF_NAME)
            if not (yield from cursor.expect(_SEPARATOR)):
                return
            if name == "function":
                name = (yield from cursor.word(END_OF_NAME)) or name
            if (yield from cursor.expect(_FENCE)):
                yield from cursor.accept("json")
            if not (self.is_name(name) and (yield from cursor.skip_spaces()) == "{"):
                return
            out.call(name, self.new_id())
            yield from cursor.json_value(out.arguments)
            for ending in (_FENCE, _CALL_END, _SECTION_END):
                yield from cursor.expect(ending)
            cursor.discard_pending()
            goes_on = yield from cursor.accept(_CALL)

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        heads = {name: self.spelled(rules, _CALL + name.join(self.around_name)) for name in schemas}
        call = rules.define(
            "call", lark.one_of(f"{heads[name]} {arguments_of(each)}" for name, each in schemas.items())
        )
        listed = self.repeated(f"{call} {self.spelled(rules, self.after_arguments + _CALL_END)}", '"\\n"?')
        return f"{listed} {rules.marker(_SECTION_END)}"


class DeepSeekV3(DeepSeekV31):
    """The word "function", the separator, NAME and a fenced block of JSON, as V3 and R1 write it."""

    template_hints = (_SECTION, _SEPARATOR, f"{_FENCE}json")
    around_name = (f"function{_SEPARATOR}", f"\n{_FENCE}json\n")
    after_arguments = f"\n{_FENCE}"
