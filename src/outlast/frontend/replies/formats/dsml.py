"""DSML, the calls of DeepSeek-V3.2 and V4: XML in which each parameter says whether it is a string or JSON."""

from typing import Any, ClassVar

from outlast.frontend.grammar import lark
from outlast.frontend.replies.argument_types import ArgumentTypes, Types
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import END_OF_NAME, Marked, Schemas, arguments_of
from outlast.frontend.replies.formats.parameters import ANY_KEY, ANY_VALUE, Parameter, parameters_of
from outlast.frontend.replies.formats.xml_calls import Value
from outlast.frontend.replies.transcript import Transcript

_DSML = "\uff5cDSML\uff5c"  # the one part of each tag that is a token
_CALL, _CALL_END = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
_KEY, _KEY_END, _VALUE_END = f'<{_DSML}parameter name="', '" string="', f"</{_DSML}parameter>"
_STRING, _JSON = 'true">', 'false">'
_GAP = '"\\n"'


class DeepSeekV32(Marked):
    """One JSON object may stand for all of a call's arguments, as it must for a schema that cannot be split."""

    template_hints = (_DSML, "function_calls>")
    markers = (_DSML,)
    other_openers = (_CALL,)
    section: ClassVar[str] = "function_calls"

    @property
    def opener(self) -> str:
        return f"<{_DSML}{self.section}>"

    @property
    def closer(self) -> str:
        return f"</{_DSML}{self.section}>"

    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        goes_on = opener == _CALL or (yield from cursor.expect(_CALL))
        while goes_on:
            name = yield from cursor.word(END_OF_NAME)
            if not (self.is_name(name) and (yield from cursor.accept('">'))):
                return
            if (yield from cursor.skip_spaces()) == "{":
                out.call(name, self.new_id())
                yield from cursor.json_value(out.arguments)
            elif not (yield from self._read_arguments(cursor, out, name)):
                return
            for ending in (_CALL_END, self.closer):
                yield from cursor.expect(ending)
            cursor.discard_pending()
            goes_on = yield from cursor.accept(_CALL)

    def _read_arguments(self, cursor: Cursor, out: Transcript, name: str) -> Reading[bool]:
        """Opens the call once it has plainly begun. If it breaks off later, its JSON is left unclosed."""
        types, is_open = ArgumentTypes(self.use.tools[name].schema if name in self.use.tools else {}), False
        while (yield from cursor.expect(_KEY)):
            key, _ = yield from cursor.word_before(_KEY_END)
            if not (kind := (yield from cursor.sees(_STRING, _JSON))):
                return False
            yield from cursor.accept(kind)
            if not is_open:
                out.call(name, self.new_id())
            out.arguments(f"{', ' if is_open else '{'}{lark.literal(key)}: ")
            is_open, allowed = True, types.of(key).names
            # The schema overrules a model that calls a number a string.
            names = frozenset({"string"}) if kind == _STRING and "string" in allowed else allowed - {"string"}
            value = Value(out, Types(names), None)
            cursor.discard_pending()
            is_whole = bool((yield from cursor.until(_VALUE_END, sink=value.write)))
            value.end(is_whole=is_whole, drops_newline=False)
            cursor.discard_pending()
            if not is_whole:
                return False
        has_stopped = is_open and not (yield from cursor.peek()) and not cursor.is_cut_short
        if not (has_stopped or (yield from cursor.sees(_CALL_END, self.closer))):
            return False
        if not is_open:
            out.call(name, self.new_id())
        out.arguments("}" if is_open else "{}")
        return True

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        text = _text_through(rules, _VALUE_END)
        heads = {name: self.spelled(rules, f'{_CALL}{name}">') for name in schemas}
        named = (f"{heads[name]} {_GAP} {self._arguments(rules, each, text)}" for name, each in schemas.items())
        call = f"{rules.define('call', lark.one_of(named))} {self.spelled(rules, _CALL_END)} {_GAP}"
        return f"{_GAP} {self.repeated(call, '')} {self.spelled(rules, self.closer)}"

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return f'"\\n\\n"? {self.spelled(rules, self.opener)} {calls}'

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{rules.define('TEXT', lark.text_without(self.opener))} | {_text_through(rules, self.opener)} {calls}"

    def _arguments(self, rules: lark.Builder, schema: dict[str, Any] | None, text: str) -> str:
        def argument(key: str, parameter: Parameter) -> str:
            return f"({self.spelled(rules, _KEY)} {key} {self._value(rules, parameter, text)} {_GAP})"

        if schema is None:
            return f"{argument(ANY_KEY, ANY_VALUE)}*"
        if (parameters := parameters_of(schema)) is None:
            return f"{arguments_of(schema)} {_GAP}"
        return " ".join(
            argument(lark.literal(key), each) + "?" * (not each.is_required) for key, each in parameters.items()
        )

    def _value(self, rules: lark.Builder, parameter: Parameter, text: str) -> str:
        as_string, as_json = (lark.literal(_KEY_END + kind) for kind in (_STRING, _JSON))
        end, strings = self.spelled(rules, _VALUE_END), [each for each in parameter.strings if _DSML not in each]
        choices = [f"{lark.literal(_KEY_END + _STRING + each)} {end}" for each in strings]
        choices += [f"{as_string} {text}"] * parameter.takes_any_string
        return lark.one_of([*choices, f"{as_json} {parameter.as_literal()} {end}"])


class DeepSeekV4(DeepSeekV32):
    template_hints = (_DSML, "tool_calls>")
    section = "tool_calls"


def _text_through(rules: lark.Builder, tag: str) -> str:
    """Any text up to and including a tag, whose middle may be a control token."""
    if (token := rules.marker(_DSML)) == lark.literal(_DSML):
        return rules.text_through(tag)
    before, after = tag.split(_DSML)
    text = rules.define("TEXT", f"{lark.text_without(_DSML)} & /(?s:.*){lark.escaped(before)}/")
    return f"{text} {token} {lark.literal(after)}"
