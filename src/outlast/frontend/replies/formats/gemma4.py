"""<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>, as Gemma 4 writes it.

JSON arguments are parsed too, and are what the grammar enforces.
"""

import json
from typing import ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import END_OF_NAME, Marked, Schemas, arguments_of
from outlast.frontend.replies.literals import decoded
from outlast.frontend.replies.transcript import Transcript

_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}


class Gemma4(Marked):
    template_hints: ClassVar[tuple[str, ...]] = ("<|tool_call>", "call:")
    markers = ("<|tool_call>", "<tool_call|>", '<|"|>')

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        _, closer, quote = self.markers
        if not ((yield from cursor.expect("call:")) and self.is_name(name := (yield from cursor.word(END_OF_NAME)))):
            return
        if (has_arguments := (yield from cursor.expect("{"))) or (yield from cursor.accept(closer)):
            out.call(name, self.new_id())
            out.arguments("{" if has_arguments else "{}")
            if has_arguments:
                yield from _rest_as_json(cursor, out, closer, quote)
                yield from cursor.expect(closer)
            cursor.discard_pending()

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        named = lark.one_of(f"{lark.literal(f'call:{name}')} {arguments_of(each)}" for name, each in schemas.items())
        return self.repeated(
            f"{rules.define('call', named)} {rules.marker(self.markers[1])}", rules.marker(self.opener)
        )


class FunctionGemma(Gemma4):
    template_hints = ("<start_function_call>", "call:")
    markers = ("<start_function_call>", "<end_function_call>", "<escape>")


def _rest_as_json(cursor: Cursor, out: Transcript, closer: str, quote: str) -> Reading[None]:
    """Converts the rest of an opened object to JSON, without validating it."""
    depth = 1
    while depth and (first := (yield from cursor.skip_spaces())):
        if first == '"':
            yield from cursor.json_value(out.arguments)
        elif (yield from cursor.accept(quote)):
            out.arguments('"')
            closed = yield from cursor.until(quote, sink=lambda text: out.arguments(lark.literal(text)[1:-1]))
            out.arguments('"' if closed else "")
        else:
            word, marker = yield from cursor.word_before(*_PUNCTUATION, closer)
            if word:  # the template writes null as Python does
                value = word if marker == ":" else decoded("null" if word == "None" else word, otherwise=word)
                out.arguments(json.dumps(value, ensure_ascii=False))
            if marker not in _PUNCTUATION:
                return
            out.arguments(_PUNCTUATION[marker])
            depth += (marker in "{[") - (marker in "}]")
