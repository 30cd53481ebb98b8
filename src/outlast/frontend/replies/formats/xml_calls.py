"""The formats that write each argument between tags: a string as bare text, and any other value as a literal.

Nothing is escaped, so only the tool's schema tells the string 94107 from the number, and only what follows a tag tells
whether it is part of a value.
"""

import json
import re
from typing import Any, ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.argument_types import ArgumentTypes, Types
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import END_OF_NAME, Marked, Schemas, arguments_of
from outlast.frontend.replies.formats.json_calls import read_json_calls
from outlast.frontend.replies.formats.parameters import ANY_KEY, Parameter, parameters_of
from outlast.frontend.replies.literals import PYTHON_WORDS
from outlast.frontend.replies.transcript import Transcript

_TOOL_CALL = ("<tool_call>", "</tool_call>")
_KEY = re.compile(r'[^<>="\n]+')


class XmlCalls(Marked):
    """One JSON object may stand for all of a call's arguments, as it must for a schema that cannot be split."""

    around_name: ClassVar[tuple[str, str]]
    around_key: ClassVar[tuple[str, str]]
    around_value: ClassVar[tuple[str, str]]
    closers: ClassVar[tuple[str, ...]]  # of a call, from the inside out
    padding: ClassVar[str] = ""  # on both sides of a value
    gap: ClassVar[str] = '"\\n"?'  # the grammar of what is between two tags
    quoting: ClassVar[re.Pattern[str] | None] = None  # which a value may have, with the value as its group

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        start = self.around_name[0].lstrip()
        if opener != start and (yield from cursor.skip_spaces()) == "{":
            yield from read_json_calls(self, cursor, out, self.closers[-1])
            return
        if not (opener == start or (yield from cursor.expect(start))):
            return
        name = yield from cursor.word(END_OF_NAME)
        is_name = name in self.use.tools if opener == start else self.is_name(name)  # prose may show the bare tag
        if is_name and (yield from cursor.accept(self.around_name[1])):
            yield from self._read_arguments(cursor, out, name)

    def _skip_closers(self, cursor: Cursor) -> Reading[None]:
        for closer in self.closers:
            yield from cursor.expect(closer)
        cursor.discard_pending()

    def _read_arguments(self, cursor: Cursor, out: Transcript, name: str) -> Reading[None]:
        """Opens the call once it has plainly begun. If it breaks off later, its JSON is left unclosed."""
        if (yield from cursor.skip_spaces()) == "{":
            out.call(name, self.new_id())
            yield from cursor.json_value(out.arguments)
            yield from self._skip_closers(cursor)
            return
        schema = self.enforced.get(name)
        types = ArgumentTypes(schema or (self.use.tools[name].schema if name in self.use.tools else {}))
        enforced = (schema and parameters_of(schema)) or {}
        next_keys = {key.join(self.around_key) for key in types.declared} or {self.around_key[0]}
        ending: str | None = ""  # the tag that ended the latest value
        while ending not in self.closers and (yield from cursor.expect(self.around_key[0])):
            if (key := (yield from self._read_key(cursor, types))) is None:
                return
            if not ending:
                out.call(name, self.new_id())
            out.arguments(f"{', ' if ending else '{'}{lark.literal(key)}: ")
            next_keys.discard(key.join(self.around_key))
            if key in enforced:
                ending = yield from self._read_enforced_value(cursor, out, types.of(key), enforced[key])
            else:
                ending = yield from self._read_value(cursor, out, types.of(key), next_keys)
            cursor.discard_pending()
            if not ending:
                return
        has_stopped = ending and not (yield from cursor.peek()) and not cursor.is_cut_short
        if has_stopped or ending in self.closers or (yield from cursor.sees(*self.closers)):
            if not ending:
                out.call(name, self.new_id())
            out.arguments("}" if ending else "{}")
            yield from self._skip_closers(cursor)

    def _read_key(self, cursor: Cursor, types: ArgumentTypes) -> Reading[str | None]:
        key, marker = yield from cursor.word_before(self.around_key[1])
        if not (marker and (key in types.declared or _KEY.fullmatch(key))):
            return None
        return key if not self.around_value[0] or (yield from cursor.expect(self.around_value[0])) else None

    def _read_value(self, cursor: Cursor, out: Transcript, types: Types, next_keys: set[str]) -> Reading[str | None]:
        """Returns the tag that ends the value: its own, or where that is missing, the next key or the call's end."""
        is_padded = bool(self.padding) and (yield from cursor.accept(self.padding))
        value, closer = Value(out, types, self.quoting), self.around_value[1]
        cursor.discard_pending()
        while tag := (yield from cursor.before(closer, *self.closers, *next_keys, sink=value.write)):
            if tag in next_keys and (value.is_at_line_start or not is_padded):
                break
            yield from cursor.accept(tag)
            if tag == closer:
                # At the start of a line it is where the template puts it, so any other tag may follow.
                following = ("<",) if is_padded and value.is_at_line_start else (self.around_key[0], *self.closers)
                if (yield from _goes_on_with(cursor, *following)) and not (yield from cursor.sees(closer)):
                    break
            elif tag in self.closers:
                outer = self.closers[self.closers.index(tag) + 1 :]
                if (yield from _goes_on_with(cursor, *outer, self.opener, *self.other_openers)):
                    break
            cursor.emit_pending(value.write)
        value.end(is_whole=bool(tag), drops_newline=bool(self.padding) or tag != closer)
        return tag

    def _read_enforced_value(
        self, cursor: Cursor, out: Transcript, types: Types, rule: Parameter
    ) -> Reading[str | None]:
        """Reads what the grammar lets through, in which the first closing tag outside a JSON string is the real one."""
        yield from cursor.accept(self.padding)
        if self._is_bare(rule):
            value = Value(out, types, None)
            tag = yield from cursor.until(self.around_value[1], sink=value.write)
            value.end(is_whole=bool(tag), drops_newline=bool(self.padding))
        else:
            text = yield from cursor.json_text()
            tag = yield from cursor.until(self.around_value[1])
            out.arguments(json.dumps(PYTHON_WORDS[text]) if text in PYTHON_WORDS else text)
        return tag

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        text = rules.text_through(self.around_value[1])
        named = (
            f"{self.spelled(rules, name.join(self.around_name))} {self._arguments(rules, schema, text)}"
            for name, schema in schemas.items()
        )
        closers = f" {self.gap} ".join(map(rules.marker, self.closers))
        call = f"{self.gap if len(self.closers) > 1 else ''} {rules.define('call', lark.one_of(named))} {closers}"
        return self.repeated(call, f"{self.gap} {rules.marker(self.opener)}")

    def _arguments(self, rules: lark.Builder, schema: dict[str, Any] | None, text: str) -> str:
        before_key, after_key = (self.spelled(rules, each) for each in self.around_key)
        opening = self.spelled(rules, self.around_value[0] + self.padding)
        before_value = f"{after_key} {self.gap if self.around_value[0] else ''} {opening}"
        if schema is None:
            return f"{self.gap} ({before_key} {ANY_KEY} {before_value} {text} {self.gap})*"
        if (parameters := parameters_of(schema)) is None:
            return f"{self.gap} {arguments_of(schema)} {self.gap}"
        return f"{self.gap} " + " ".join(
            f"({before_key} {lark.literal(key)} {before_value} {self._value(rules, each, text)} {self.gap})"
            + ("" if each.is_required else "?")
            for key, each in parameters.items()
        )

    def _value(self, rules: lark.Builder, parameter: Parameter, text: str) -> str:
        closer = self.spelled(rules, self.padding + self.around_value[1])
        if not self._is_bare(parameter):
            return f"{parameter.as_literal()} {closer}"
        if parameter.takes_any_string:
            return text
        choices = [*parameter.strings, *(("null", "None") if None in parameter.values else ())]
        return lark.one_of(f"{lark.literal(choice) if choice else ''} {closer}" for choice in choices)

    def _is_bare(self, parameter: Parameter) -> bool:
        return parameter.is_text and not any(self.around_value[1] in each for each in parameter.strings)


class QwenXml(XmlCalls):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>, with a line for each."""

    template_hints = ("<tool_call>", "<function=", "<parameter=")
    markers = _TOOL_CALL
    other_openers = ("<function=",)
    around_name, around_key, around_value = ("<function=", ">"), ("<parameter=", ">"), ("", "</parameter>")
    closers = ("</function>", "</tool_call>")
    padding, gap = "\n", '"\\n"'


class Glm(XmlCalls):
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"""

    template_hints = ("<tool_call>", "<arg_key>", "<arg_value>")
    around_name, around_key, around_value = ("", ""), ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>")
    markers = (*_TOOL_CALL, *around_key, *around_value)
    closers = ("</tool_call>",)


class MiniCpm(XmlCalls):
    """<function name="NAME"><param name="KEY">VALUE</param></function>, where a value may be a CDATA section."""

    template_hints = ("<|im_start|>", '<function name="', '<param name="')
    markers = ("<function", "</function>", "<param", "</param>")
    around_name, around_key, around_value = (' name="', '">'), ('<param name="', '">'), ("", "</param>")
    closers = ("</function>",)
    quoting = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


class Functionary31(XmlCalls):
    """<function=NAME>{...}</function>, as Functionary 3.1 writes it."""

    template_hints = ("<|start_header_id|>", "'<function='")
    markers = ("<function=",)
    around_name, around_key, around_value = ("", ">"), QwenXml.around_key, QwenXml.around_value
    closers = ("</function>",)

    def _arguments(self, rules: lark.Builder, schema: dict[str, Any] | None, text: str) -> str:
        return arguments_of(schema)


def _goes_on_with(cursor: Cursor, *tags: str) -> Reading[bool]:
    """Whether one of the tags, or the end, comes after any whitespace."""
    return not (yield from cursor.skip_spaces()) or bool((yield from cursor.sees(*tags)))


class Value:
    """Writes one value as JSON. It is streamed from the moment that it can only be a string."""

    def __init__(self, out: Transcript, types: Types, quoting: re.Pattern[str] | None) -> None:
        self._out, self._types, self._quoting = out, types, quoting
        self._may_stream = types.is_text and not quoting
        self._pieces: list[str] = []
        self._newline = ""  # at the end of the text so far, which may be the format's and not the value's
        self._is_streaming, self.is_at_line_start = False, True

    def write(self, more: str) -> None:
        self.is_at_line_start = more.endswith("\n")
        self._add(self._newline + more.removesuffix("\n"))
        self._newline = "\n" if self.is_at_line_start else ""

    def end(self, *, is_whole: bool, drops_newline: bool) -> None:
        self._add("" if drops_newline else self._newline)
        if is_whole and not self._is_streaming:
            text = "".join(self._pieces)
            quoted = self._quoting and self._quoting.fullmatch(text)
            value = self._types.value_of(quoted[1] if quoted else text)
            self._out.arguments(json.dumps(value, ensure_ascii=False))
        elif "string" in self._types.names:
            self._stream()
            self._out.arguments('"' if is_whole else "")
        else:
            self._out.arguments("".join(self._pieces))

    def _add(self, text: str) -> None:
        self._pieces.append(text)
        if self._may_stream and (self._is_streaming or not self._may_become_null()):
            self._stream()

    def _may_become_null(self) -> bool:
        return any(word.startswith("".join(self._pieces)) for word in ("null", "None"))

    def _stream(self) -> None:
        self._out.arguments(lark.literal("".join(self._pieces))[int(self._is_streaming) : -1])
        self._pieces, self._is_streaming = [], True
