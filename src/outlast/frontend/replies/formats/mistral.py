"""[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...], or in newer models [TOOL_CALLS]name[ARGS]{...} for each."""

import secrets
import string

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Marked, Schemas, arguments_of, json_call
from outlast.frontend.replies.transcript import Transcript

_CALLS, _ARGUMENTS, _ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"


class Mistral(Marked):
    template_hints = (_CALLS,)
    markers = (_CALLS, _ARGUMENTS, _ID)

    def new_id(self) -> str:
        """Returns nine letters and digits, since Mistral's templates refuse any other id."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def read_calls(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        if (yield from cursor.expect("[")):
            while (yield from self.read_json_call(cursor, out)):
                goes_on = yield from cursor.expect(",")
                yield from cursor.expect("]")
                cursor.discard_pending()
                if not goes_on:
                    return
            return
        name, marker = yield from cursor.word_before(_ARGUMENTS, _ID)
        if marker == _ID:
            marker = yield from cursor.until(_ARGUMENTS)
        if marker and self.is_name(name) and (yield from cursor.skip_spaces()) == "{":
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
