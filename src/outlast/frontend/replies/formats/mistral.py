"""[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...], or in newer models [TOOL_CALLS]name[ARGS]{...} for each."""

import secrets
import string

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import END_OF_NAME, Marked, Schemas, arguments_of
from outlast.frontend.replies.formats.json_calls import json_call, read_json_calls
from outlast.frontend.replies.transcript import Transcript

_CALLS, _ARGUMENTS, _ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"


class Mistral(Marked):
    template_hints = (_CALLS,)
    markers = (_CALLS, _ARGUMENTS, _ID)

    def new_id(self) -> str:
        """Returns nine letters and digits, since Mistral's templates refuse any other id."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        if not (name := (yield from cursor.word(END_OF_NAME))):
            yield from read_json_calls(self, cursor, out)
            return
        if (yield from cursor.expect(_ID)):
            yield from cursor.word(END_OF_NAME)
        yield from cursor.expect(_ARGUMENTS)
        if self.is_name(name) and (yield from cursor.skip_spaces()) == "{":
            cursor.discard_pending()
            out.call(name, self.new_id())
            yield from cursor.json_value(out.arguments)

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        if _ARGUMENTS not in self.template_markers:
            listed = self.repeated(json_call(rules, schemas), '", "')
            return f'" "? "[" {listed} "]"'
        named = (
            f"{lark.literal(name)} {rules.marker(_ARGUMENTS)} {arguments_of(each)}" for name, each in schemas.items()
        )
        return self.repeated(rules.define("call", lark.one_of(named)), rules.marker(_CALLS))
