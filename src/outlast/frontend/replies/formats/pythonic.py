"""The formats that write calls as Python does: [NAME(KEY=VALUE, ...), ...]

Some templates put a string between quotes without escaping it, and their models do the same. So where a string ends
can depend on what follows, and calls are parsed once the reply is complete.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.argument_types import ArgumentTypes, Types
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Marked, Schemas, Unmarked, arguments_of
from outlast.frontend.replies.formats.parameters import ANY_KEY, ANY_VALUE, KEY, Parameter, parameters_of
from outlast.frontend.replies.literals import INVALID, STRING, end_of_brackets, literal
from outlast.frontend.replies.transcript import Transcript

_END_OF_NAME = re.compile(r'[\s<>\[\]{}"(]')
_CALL = re.compile(r'\s*+([^\s<>\[\]{}"(]++)\(')
_LIST_START, _LIST_END = re.compile(r"\s*+\[?"), re.compile(r"\s*+\]")
_COMMA = re.compile(r"\s*+,?")
_KEYWORD = re.compile(rf"\s*+({KEY})\s*+=\s*+|\s*+\*\*(?=\{{)")
_CALL_END = re.compile(r"\s*+\)")
_WORD = re.compile(r"[^\s,)]*+")
_EXPRESSION = re.compile(r"""[\w.]*+\(|[bfr]{1,2}['"]""")
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\[\\'"nrt])*'/"""


class PythonCalls(Marked):
    """The grammar gives a schema that cannot be split by parameter as NAME(**{...})."""

    closer: ClassVar[str] = ""
    is_list: ClassVar[bool] = True  # otherwise each call has a line

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        yield from cursor.expect("[")
        if not (self.is_name((yield from cursor.word(_END_OF_NAME))) and (yield from cursor.sees("("))):
            return
        yield from cursor.until()
        cursor.emit_pending(lambda text: self._parse(text, opener, out, is_cut_short=cursor.is_cut_short))

    def _parse(self, text: str, opener: str, out: Transcript, *, is_cut_short: bool) -> None:
        """Reads the rest of the reply, from its first opener. From a call that does not parse onwards, all is text."""
        done, at = 0, _after(_LIST_START, text, text.index(opener) + len(opener))
        closer = re.compile(rf"\s*+{re.escape(self.closer)}" if self.closer else "")
        while (head := _CALL.match(text, at)) and self.is_name(head[1]):
            if not (found := _Arguments(self, head[1], text, is_cut_short=is_cut_short).parse(head.end())):
                break
            out.call(head[1], self.new_id())
            out.arguments(json.dumps(found[0], ensure_ascii=False))
            at = _after(_COMMA, text, found[1])
            done = _after(closer, text, _after(_LIST_END, text, at))
            if done > at:
                if (start := text.find(self.opener, done)) < 0:
                    break
                out.text(text[done:start])
                done, at = start, _after(_LIST_START, text, start + len(self.opener))
        out.text(text[done:])

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        named = (f'{lark.literal(f"{name}(")} {_arguments(rules, each)} ")"' for name, each in schemas.items())
        listed = self.repeated(rules.define("call", lark.one_of(named)), '", "' if self.is_list else '"\\n"')
        return (f'"[" {listed} "]" ' if self.is_list else f"{listed} ") + self.spelled(rules, self.closer)


class Pythonic(Unmarked, PythonCalls):
    """The list is the whole reply, as in ToolACE, and in Llama 3.2 or Gemma 3 when the prompt asks for that."""

    template_hints = ("[func_name1(",)
    markers = ("<|python_tag|>",)
    bracket = "["


class Lfm2(PythonCalls):
    template_hints = ("<|im_start|>", "List of tools: ")  # some of its templates never write a call
    markers = ("<|tool_call_start|>", "<|tool_call_end|>")
    closer = "<|tool_call_end|>"


class Olmo3(PythonCalls):
    template_hints = ("<function_calls>", "<functions>")
    markers = ("<function_calls>", "</function_calls>")
    closer, is_list = "</function_calls>", False


class _Arguments:
    """Parses the arguments of one call."""

    def __init__(self, form: PythonCalls, name: str, text: str, *, is_cut_short: bool) -> None:
        self._text, self._is_enforced = text, name in form.enforced
        self._types = ArgumentTypes(form.use.tools[name].schema if name in form.use.tools else {})
        next_key = rf",?\s*+{_any_of(self._types.declared)}\s*+=(?!=)"
        self._after_literal = re.compile(rf"\s*+(?:,\s*+{KEY}\s*+=|,?\s*+\)|{next_key})")
        # What can follow a string that is no valid literal. Code inside it looks much the same, so this asks for more.
        end = _any_of(filter(None, [form.closer])) + ("" if is_cut_short else r"|\Z")
        self._boundary = rf"{next_key}|\)\s*+(?:\]?\s*+(?:{end})|,?\s*+{_any_of(form.use.tools)}\()"

    def parse(self, at: int) -> tuple[dict[str, Any], int] | None:
        """Returns the arguments that start at `at`, and where the call ends."""
        arguments: dict[str, Any] = {}
        while not (end := _CALL_END.match(self._text, at)):
            if not (keyword := _KEYWORD.match(self._text, at)) or keyword[1] in arguments:
                return None
            value, at = self._value(keyword.end(), self._types.of(keyword[1]) if keyword[1] else Types())
            if value is INVALID or not (keyword[1] or isinstance(value, dict)):
                return None
            arguments |= {keyword[1]: value} if keyword[1] else value
            at = _after(_COMMA, self._text, at)
        return arguments, end.end()

    def _value(self, at: int, types: Types) -> tuple[Any, int]:
        text, string = self._text, STRING.match(self._text, at)
        is_word = not string and not text.startswith(("[", "{"), at)
        end = string.end() if string else _after(_WORD, text, at) if is_word else end_of_brackets(text, at)
        if (value := literal(text[at:end])) is not INVALID and self._after_literal.match(text, end):
            lacks_quotes = is_word and types.is_text and value is not None and not self._is_enforced
            return text[at:end] if lacks_quotes else value, end
        # The text is then the string itself, between quotes or without any.
        quote = text[at] if string else ""
        if not quote and (not types.is_text or _EXPRESSION.match(text, at)):
            return INVALID, at
        found = re.compile(f"{quote or '(?=[,)])'}(?={self._boundary})").search(text, at + len(quote))
        return (text[at + len(quote) : found.start()], found.end()) if found else (INVALID, at)


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def _any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, words)) or '(?!)'})"


def _arguments(rules: lark.Builder, schema: dict[str, Any] | None) -> str:
    if schema is None:
        any_argument = rules.define("argument", f'{ANY_KEY} "=" {_value(ANY_VALUE)}')
        return f'({any_argument} (", " {any_argument})*)?'
    if (parameters := parameters_of(schema)) is None:
        return f'"**" {arguments_of(schema)}'
    # Any optional argument may be the first, which has no comma. So each place has a rule with a comma and one without.
    first = later = ""
    for key, each in reversed(parameters.items()):
        argument = rules.define("argument", f"{lark.literal(f'{key}=')} {_value(each)}")
        optional = "" if each.is_required else "?"
        from_here = f"{argument} {later}"
        first = rules.define("first", f"{from_here} | {first}" if optional and first else f"({from_here}){optional}")
        later = rules.define("later", f'(", " {argument}){optional} {later}')
    return first


def _value(parameter: Parameter) -> str:
    quoted = (
        [_SINGLE_QUOTED] if parameter.takes_any_string else [lark.literal(repr(each)) for each in parameter.strings]
    )
    return lark.one_of([parameter.as_literal(), *quoted])
