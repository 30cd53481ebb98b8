"""Base classes for tool call formats. Each format has a parser and a matching grammar."""

import abc
import functools
import re
import uuid
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeAlias

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.replies.transcript import Transcript

Schemas: TypeAlias = Mapping[str, dict[str, Any] | None]
Openers: TypeAlias = Mapping[str, "Marked"]

END_OF_NAME = re.compile(r'[\s<>\[\]{}"]')
_USUAL_NAME = re.compile(r"[\w.:/-]+")


class Format(abc.ABC):
    template_hints: ClassVar[tuple[str, ...]]  # a chat template with all of these uses this format
    markers: ClassVar[tuple[str, ...]]  # which may be special tokens

    def __init__(self, use: ToolUse, template_markers: Collection[str] = ()) -> None:
        self.use, self.template_markers = use, template_markers

    @functools.cached_property
    def enforced(self) -> Schemas:
        """The schemas that the grammar holds calls to, by the tool's name."""
        schemas = self.use.enforced_schemas() if self.use.is_enforced else {}
        return {name: schema for name, schema in schemas.items() if schema is not None}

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

    def is_name(self, name: object) -> bool:
        """A call to an unknown tool is still a call, which the caller can correct."""
        return isinstance(name, str) and (name in self.use.tools or bool(_USUAL_NAME.fullmatch(name)))

    def spelled(self, rules: lark.Builder, text: str) -> str:
        """Returns the grammar of a fixed text, in which each of the format's markers is its token, if it has one."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.markers))})", text)
        return " ".join(rules.marker(piece) for piece in pieces if piece)


class Marked(Format):
    """A format whose calls follow an opener within the text. `calls` is the grammar of what follows it."""

    other_openers: ClassVar[tuple[str, ...]] = ()  # which models write too, though no grammar allows them

    @property
    def opener(self) -> str:
        return self.markers[0]

    @abc.abstractmethod
    def read_calls(self, cursor: Cursor, out: Transcript, opener: str) -> Reading[None]:
        """Parses the calls after an opener. Text that is left pending becomes content."""

    def read_start(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        """Parses the calls that begin an answer with no opener."""
        yield from ()

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{rules.marker(self.opener)} {calls}"

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{rules.define('TEXT', lark.text_without(self.opener))} | {rules.text_through(self.opener)} {calls}"

    def repeated(self, call: str, separator: str) -> str:
        return f"{call} ({separator} {call})*" if self.use.is_parallel else call


class Unmarked(Marked):
    """A format whose calls are the whole answer. The opener is optional."""

    bracket: ClassVar[str]  # the first character of the calls

    def read_start(self, cursor: Cursor, out: Transcript) -> Reading[None]:
        if (yield from cursor.skip_spaces()) == self.bracket:
            yield from self.read_calls(cursor, out, "")

    def is_name(self, name: object) -> bool:
        """With no marker, only the name tells a call from an answer that looks like one."""
        return isinstance(name, str) and name in self.use.tools

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{rules.marker(self.opener)}? {calls}"

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        text = rules.define("TEXT", rf"~/(?s:\s*\{self.bracket}.*)/ & {lark.text_without(self.opener)}")
        return f"{text} | {self.only_calls(rules, calls)}"


def arguments_of(schema: dict[str, Any] | None) -> str:
    return lark.json_value(schema or {"type": "object"}, lark.ON_ONE_LINE)
