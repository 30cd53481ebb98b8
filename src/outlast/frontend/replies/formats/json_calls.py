"""The formats in which a call is the object {"name": ..., "arguments": {...}}. They differ in what surrounds it."""

from typing import ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Format, Marked, Schemas, Unmarked, arguments_of
from outlast.frontend.replies.literals import decoded
from outlast.frontend.replies.transcript import Transcript

_ARGUMENT_KEYS = ("arguments", "parameters")


class JsonList(Marked):
    """A list of calls after the opener. The parser also takes calls that are in no list."""

    closer: ClassVar[str] = ""

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        yield from read_json_calls(self, cursor, out, self.closer)

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        listed = self.repeated(json_call(rules, schemas), '", "')
        bracket = "" if self.opener.endswith("[") else '"["'
        return f'{bracket} {listed} "]" {self.spelled(rules, self.closer)}'


class Hermes(JsonList):
    """<tool_call>{...}</tool_call> for each call, as Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4 write it."""

    template_hints = ("<tool_call>", "</tool_call>", '"arguments')  # others put XML between the tags
    markers = ("<tool_call>", "</tool_call>")
    closer = "</tool_call>"

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        opener, closer = map(rules.marker, self.markers)
        return self.repeated(f'"\\n" {json_call(rules, schemas)} "\\n" {closer}', f'"\\n" {opener}')


class Granite3(JsonList):
    template_hints = ("<|start_of_role|>", "<|tool_call|>")
    markers = ("<|tool_call|>", "<tool_call>")
    other_openers = ("<tool_call>",)  # Granite 3.1 spells it so


class Nemotron(JsonList):
    template_hints = markers = ("<TOOLCALL>", "</TOOLCALL>")
    closer = "</TOOLCALL>"


class Apriel(JsonList):
    template_hints = ("<tool_calls>[", "[BEGIN FINAL RESPONSE]")
    markers = ("<tool_calls>", "</tool_calls>")
    closer = "</tool_calls>"


class Phi4Mini(JsonList):
    template_hints = ("<|tool|>", "<|/tool|>")
    markers = ("<|tool_call|>", "<|/tool_call|>")
    closer = "<|/tool_call|>"
    other_openers = ("functools[",)


class Functools(JsonList):
    """What vLLM's template asks of Phi-4-mini."""

    template_hints = markers = ("functools[",)


class GigaChat(JsonList):
    """One call, which in GigaChat 3.0 is a message of its own."""

    template_hints = ("<|role_sep|>", "function call")
    markers = ("<|function_call|>", "<|message_sep|>", "<|role_sep|>")
    other_openers = markers[:2]
    _ROLE = "function call<|role_sep|>"

    @property
    def opener(self) -> str:
        return self.markers[0 if self.markers[0] in self.template_markers else 1]

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        if opener == self.markers[0] or (yield from cursor.expect(self._ROLE)):
            yield from super().read_calls(cursor, out, opener)
        else:  # the end of an ordinary message
            cursor.discard_pending()

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        header = "" if self.opener == self.markers[0] else f"\n\n{self._ROLE}\n"
        return f"{self.spelled(rules, header)} {json_call(rules, schemas)}"

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        return super().text_or_calls(rules, calls if self.opener == self.markers[0] else f'({calls} | "\\n\\n")')


class Llama3(Unmarked, JsonList):
    """{"name": ..., "parameters": {...}}; {...}, as the whole reply, or after <|python_tag|>."""

    template_hints = ("<|start_header_id|>", '"parameters"')
    markers = ("<|python_tag|>",)
    bracket = "{"

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        return self.repeated(json_call(rules, schemas, "parameters"), '"; "')


class Xlam(Unmarked, JsonList):
    template_hints = ("make calls in a single JSON array",)
    markers = ("<tool_call>",)
    bracket = "["


def json_call(rules: lark.Builder, schemas: Schemas, key: str = "arguments") -> str:
    heads = {name: lark.literal(f'{{"name": {lark.literal(name)}, "{key}": ') for name in schemas}
    return rules.define(
        "call", lark.one_of(f'{heads[name]} {arguments_of(each)} "}}"' for name, each in schemas.items())
    )


def read_json_calls(form: Format, cursor: Cursor, out: Transcript, closer: str = "") -> Reading[None]:
    """Parses calls that follow one another, in a list or not, up to the end of the list or `closer`."""
    yield from cursor.expect("[")
    while (yield from _read_json_call(form, cursor, out)):
        if not (yield from cursor.expect(",")):
            yield from cursor.accept(";")
        ends_list = yield from cursor.expect("]")
        is_closed = bool(closer) and (yield from cursor.expect(closer))
        cursor.discard_pending()
        if ends_list or is_closed:
            return


def _read_json_call(form: Format, cursor: Cursor, out: Transcript) -> Reading[bool]:
    """Parses {"name": ..., "arguments": ...} with its keys in any order. Returns whether it found a call."""
    if not (yield from cursor.expect("{")):
        return False
    name, arguments, has_begun = None, "{}", False
    while True:
        key = decoded((yield from cursor.json_text()))
        if not (has_begun or key in ("name", "type", "id", *_ARGUMENT_KEYS)) or not (yield from cursor.expect(":")):
            break
        if key in _ARGUMENT_KEYS and name and not has_begun and (yield from cursor.skip_spaces()) == "{":
            out.call(name, form.new_id())
            has_begun = True
            yield from cursor.json_value(out.arguments)
        elif key == "name" and not has_begun:
            if not form.is_name(name := decoded((yield from cursor.json_text()))):
                return False
        else:
            value = yield from cursor.json_text()
            arguments = value if key in _ARGUMENT_KEYS and value != "null" else arguments
        if not (yield from cursor.expect(",")):
            break
    is_closed = yield from cursor.expect("}")
    if is_closed and name and not has_begun:
        if (yield from cursor.expect(",")) and (yield from cursor.skip_spaces()) == '"':
            return False  # the brace came too early, and more keys follow
        out.call(name, form.new_id())
        out.arguments(quoted if isinstance(quoted := decoded(arguments), str) else arguments)
        has_begun = True
    return has_begun
