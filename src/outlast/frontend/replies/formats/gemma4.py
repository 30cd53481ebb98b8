"""<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>, as Gemma 4 writes it.

JSON arguments are parsed too, and are what the grammar enforces.
"""

import json

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Marked, Schemas, arguments_of, decoded
from outlast.frontend.replies.transcript import Transcript

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}


class Gemma4(Marked):
    template_hints = (_OPEN, "call:")
    markers = (_OPEN, _CLOSE, _QUOTE)

    def read_calls(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        if not (yield from cursor.expect("call:")):
            return
        name, marker = yield from cursor.word_before("{", _CLOSE)
        if marker and self.is_name(name):
            out.call(name, self.new_id())
            out.arguments("{" if marker == "{" else "{}")
            if marker == "{":
                yield from _rest_as_json(cursor, out)
                yield from cursor.expect(_CLOSE)
            cursor.discard_pending()

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        named = lark.one_of(f"{lark.literal(f'call:{name}')} {arguments_of(each)}" for name, each in schemas.items())
        return self.repeated(f"{rules.define('call', named)} {rules.marker(_CLOSE)}", rules.marker(_OPEN))


def _rest_as_json(cursor: Cursor, out: Transcript) -> Reading[None]:
    """Converts the rest of an opened object to JSON, without validating it."""
    depth = 1
    while depth and (first := (yield from cursor.skip_spaces())):
        if first == '"':
            yield from cursor.json_value(out.arguments)
        elif (yield from cursor.accept(_QUOTE)):
            out.arguments('"')
            closed = yield from cursor.until(_QUOTE, sink=lambda text: out.arguments(lark.literal(text)[1:-1]))
            out.arguments('"' if closed else "")
        else:
            word, marker = yield from cursor.word_before(*_PUNCTUATION, _CLOSE)
            if word:  # the template writes null as Python does
                value = word if marker == ":" else decoded("null" if word == "None" else word, otherwise=word)
                out.arguments(json.dumps(value, ensure_ascii=False))
            if marker not in _PUNCTUATION:
                return
            out.arguments(_PUNCTUATION[marker])
            depth += (marker in "{[") - (marker in "}]")
