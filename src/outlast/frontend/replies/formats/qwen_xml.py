"""<tool_call><function=name><parameter=key>value</parameter></function></tool_call>, as Qwen3-Coder writes it.

A value is bare text where the schema asks for any string, and otherwise JSON.
"""

import json
import re
from typing import Any

from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Schemas, decoded, json_call
from outlast.frontend.replies.formats.hermes import Hermes
from outlast.frontend.replies.transcript import Transcript

_END = "</parameter>"
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_DEFINITIONS = ("$defs", "definitions")
_FLAT_OBJECT_KEYS = {*_ANNOTATIONS, *_DEFINITIONS, "$schema", "properties", "required", "additionalProperties"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as its template writes earlier calls


class QwenXml(Hermes):
    template_hints = ("<tool_call>", "<function=", "<parameter=")

    def read_call(self, cursor: Cursor, out: Transcript) -> Reading[bool]:
        if not (yield from cursor.expect("<function=")):
            return (yield from self.read_json_call(cursor, out))
        name, marker = yield from cursor.word_before(">")
        if not (marker and self.is_name(name)):
            return False
        properties = tool.schema.get("properties") if (tool := self.use.tools.get(name)) else None
        out.call(name, self.new_id())
        out.arguments("{")
        separator = ""
        while (yield from cursor.expect("<parameter=")):
            key, _ = yield from cursor.word_before(">")
            out.arguments(f"{separator}{lark.literal(key)}: ")
            yield from cursor.accept("\n")
            if not (yield from _read_value(cursor, out, properties.get(key) if isinstance(properties, dict) else None)):
                return True
            separator = ", "
        yield from cursor.expect("</function>")
        out.arguments("}")
        return True

    def call(self, rules: lark.Builder, schemas: Schemas) -> str:
        """Returns the grammar of one call. A schema that cannot be split by parameter gets a call in JSON."""
        text = rules.text_through(_END)
        return rules.define(
            "call",
            lark.one_of(
                f'{lark.literal(f"<function={name}>")} "\\n" {_parameters(schema, text)} "</function>"'
                if schema is None or _is_flat(schema)
                else json_call(rules, {name: schema})
                for name, schema in schemas.items()
            ),
        )


def _read_value(cursor: Cursor, out: Transcript, schema: Any) -> Reading[bool]:
    """Converts one parameter's value to JSON. Returns False if the text ends first."""
    if _is_bare(schema):
        out.arguments('"')
        marker = yield from cursor.until(f"\n{_END}", _END, sink=lambda text: out.arguments(lark.literal(text)[1:-1]))
        out.arguments('"' if marker else "")
        return bool(marker)
    pieces: list[str] = []
    yield from cursor.json_value(pieces.append)  # whose strings may hold the marker
    marker = yield from cursor.until(f"\n{_END}", _END, sink=pieces.append)
    text = "".join(pieces)
    value = decoded(text, otherwise=_PYTHON_WORDS.get(text.strip(), text))
    if isinstance(schema, dict) and schema.get("type") == "string" and not isinstance(value, str):
        value = text
    out.arguments(json.dumps(value, ensure_ascii=False) if marker else text)
    return bool(marker)


def _is_bare(schema: Any) -> bool:
    if not (isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= {*_ANNOTATIONS, "enum"}):
        return False
    choices = schema.get("enum", [""])
    return isinstance(choices, list) and all(isinstance(each, str) and _END not in each for each in choices or [None])


def _is_flat(schema: dict[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _FLAT_OBJECT_KEYS
        and isinstance(properties, dict)
        and all(re.fullmatch(r"[^\s>]+", key) and isinstance(each, dict) for key, each in properties.items())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )


def _parameters(schema: dict[str, Any] | None, text: str) -> str:
    if schema is None:
        return f'("<parameter=" /[^\\s>]+/ ">\\n" {text} "\\n")*'
    definitions, end = {key: schema[key] for key in _DEFINITIONS if key in schema}, lark.literal(f"\n{_END}")
    parts = []
    for key, each in schema["properties"].items():
        if not _is_bare(each):
            value = f"{lark.json_value(each | definitions, lark.ON_ONE_LINE)} {end}"
        else:
            value = (
                lark.one_of(lark.literal(f"{choice}\n{_END}") for choice in each["enum"]) if "enum" in each else text
            )
        head = lark.literal(f"<parameter={key}>\n")
        parts.append(f'({head} {value} "\\n"){"" if key in schema.get("required", ()) else "?"}')
    return " ".join(parts)
