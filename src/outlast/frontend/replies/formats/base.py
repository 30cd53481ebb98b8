"""Base classes for tool call formats. Each format has a parser and a matching grammar."""

import abc
import contextlib
import json
import uuid
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeAlias

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.replies.transcript import Transcript

Schemas: TypeAlias = Mapping[str, dict[str, Any] | None]
_ARGUMENT_KEYS = ("arguments", "parameters")


class Format(abc.ABC):
    template_hints: ClassVar[tuple[str, ...]]  # a chat template with all of these uses this format
    markers: ClassVar[tuple[str, ...]]  # which may be special tokens

    def __init__(self, use: ToolUse, template_markers: Collection[str] = ()) -> None:
        self.use, self.template_markers = use, template_markers

    @abc.abstractmethod
    def read(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        """Parses everything that follows the reasoning."""

    @abc.abstractmethod
    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        """Returns the grammar of the calls, which `only_calls` and `text_or_calls` build on."""

    @abc.abstractmethod
    def only_calls(self, rules: lark.Builder, calls: str) -> str: ...

    @abc.abstractmethod
    def text_or_calls(self, rules: lark.Builder, calls: str) -> str: ...

    def before_answer(self, rules: lark.Builder) -> str:
        return ""

    def new_id(self) -> str:
        return f"chatcmpl-tool-{uuid.uuid4().hex}"


class Marked(Format):
    """A format whose calls follow `markers[0]` within the text. `calls` is the grammar of what follows that marker."""

    @abc.abstractmethod
    def read_calls(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        """Parses the calls after an opening marker. Text that is left pending becomes content."""

    def read(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        cursor.emit_pending(out.text)
        while (yield from cursor.until(self.markers[0], sink=out.text)):
            yield from self.read_calls(cursor, out)
            cursor.emit_pending(out.text)

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{rules.marker(self.markers[0])} {calls}"

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        opener = self.markers[0]
        return f"{rules.define('TEXT', lark.text_without(opener))} | {rules.text_through(opener)} {calls}"

    def repeated(self, call: str, separator: str) -> str:
        return f"{call} ({separator} {call})*" if self.use.is_parallel else call

    def is_name(self, name: object) -> bool:
        """Accepts any printable name: a call to an unknown tool is still a call, which the caller can correct."""
        return isinstance(name, str) and name.isprintable() and bool(name)

    def read_json_call(self, cursor: Cursor, out: Transcript) -> Reading[bool]:
        """Parses {"name": ..., "arguments": ...} with its keys in any order. Returns whether it found a call."""
        if not (yield from cursor.expect("{")):
            return False
        name, arguments, has_begun = None, "{}", False
        while True:
            key = decoded((yield from cursor.json_text()))
            if not (has_begun or key in ("name", "type", "id", *_ARGUMENT_KEYS)) or not (yield from cursor.expect(":")):
                break
            if key in _ARGUMENT_KEYS and name and not has_begun and (yield from cursor.skip_spaces()) == "{":
                out.call(name, self.new_id())
                has_begun = True
                yield from cursor.json_value(out.arguments)
            elif key == "name" and not has_begun:
                if not self.is_name(name := decoded((yield from cursor.json_text()))):
                    return False
            else:
                value = yield from cursor.json_text()
                arguments = value if key in _ARGUMENT_KEYS else arguments
            if not (yield from cursor.expect(",")):
                break
        is_closed = yield from cursor.expect("}")
        if is_closed and name and not has_begun:
            out.call(name, self.new_id())
            out.arguments(quoted if isinstance(quoted := decoded(arguments), str) else arguments)
            has_begun = True
        if has_begun:
            cursor.discard_pending()
        return has_begun


def decoded(text: str, otherwise: Any = None) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and lone surrogates
        return value
    return otherwise


def arguments_of(schema: dict[str, Any] | None) -> str:
    return lark.json_value(schema or {"type": "object"}, lark.ON_ONE_LINE)


def json_call(rules: lark.Builder, schemas: Schemas, key: str = "arguments") -> str:
    heads = {name: lark.literal(f'{{"name": {lark.literal(name)}, "{key}": ') for name in schemas}
    return rules.define(
        "call", lark.one_of(f'{heads[name]} {arguments_of(each)} "}}"' for name, each in schemas.items())
    )
