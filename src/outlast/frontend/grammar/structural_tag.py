"""Writes the Lark grammar of a structural tag, in vLLM's two spellings: `structures` with `triggers`, or a `format`.

llguidance's lexer never backtracks, so free text and the string that ends it must be one lexeme. Each format is
therefore written together with its `ends`: the strings of which one follows it.
"""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored
from outlast.frontend.grammar import lark

_Ends: TypeAlias = Sequence[str] | None
"""Empty at the end of the answer, and None before something that is not a fixed string."""

_FIELD = "structural_tag"
_ANYTHING = "(?s:.*)"
_MAX_REPEATS = 10_000


class TagGrammar:
    """The grammar of one structural tag. A control token in one of its strings is required as that token."""

    def __init__(
        self,
        tag: Mapping[str, Any],
        markers: Mapping[str, int],
        json_value: Callable[[Any, int | None], tuple[str, str | None]],
        to_lark: Callable[[str], str],
        as_text: bool,
    ) -> None:
        """`json_value` returns a schema's expression, and the schema that its values must be validated against.

        With `as_text`, the grammar is for an answer's decoded text, in which control tokens are spelled out.
        """
        self._tokens = {key: text for text, token_id in markers.items() for key in (text, token_id)}
        markers = {} if as_text else markers
        self._markers, self._json_value, self._to_lark = markers, json_value, to_lark
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or '(?!)'})")
        self._lines: list[str] = []
        self.marker_ids: set[int] = set()
        self.captures: list[tuple[str, str]] = []
        """For each numbered capture, the text before its JSON value and the schema to validate that against."""
        self.lark = "\n".join([f"start: {self._format(_format_of(tag), ())}", *self._lines])

    def _format(self, given: Any, ends: _Ends) -> str:
        form = checks.mapping(_FIELD, given)
        match form.get("type", "tag" if "begin" in form else None):
            case "any_text":
                _refuse_options(form, "max_tokens", "max_chars")
                return self._last_text(_strings(form, "excludes"), ends)
            case "tag":
                return self._tag(form, self._string(form.get("begin"), "begin"), 0, ends)
            case "sequence":
                return self._sequence(_elements(form, "elements"), ends)
            case "or":
                return lark.one_of(self._format(each, ends) for each in _elements(form, "elements"))
            case "optional":
                return lark.one_of([self._format(form.get("content"), ends), self._ending(ends)])
            case "triggered_tags":
                return self._triggered(form, ends)
            case "dispatch":
                return self._dispatch(form, ends)
        return f"{self._delimited(form)} {self._ending(ends)}"

    def _delimited(self, form: dict[str, Any]) -> str:
        """Writes a format that does not need to know what follows it."""
        match kind := form.get("type"):
            case "const_string" | "token":
                return self._literal(self._string(form, "value"))
            case "json_schema":
                return self._json(form, "", "", "")
            case "regex":
                return lark.regex(checks.text("pattern", form.get("pattern")))
            case "grammar":
                return self._define("grammar", f"%lark {{\n{self._to_lark(checks.text(kind, form.get(kind)))}\n}}")
            case "star" | "plus":
                return f"({self._format(form.get('content'), None)}){'*' if kind == 'star' else '+'}"
            case "repeat":
                least = checks.integer("min", form.get("min"), 0, _MAX_REPEATS)
                most = "" if form.get("max") == -1 else checks.integer("max", form.get("max"), least, _MAX_REPEATS)
                return f"({self._format(form.get('content'), None)}){{{least},{most}}}" if most != 0 else '""'
            case "tags_with_separator":
                tag = self._define("tag", lark.one_of(self._format(each, None) for each in _elements(form, "tags")))
                separator = self._literal(checks.text("separator", form.get("separator")))
                listed = tag if form.get("stop_after_first") else f"{tag} ({separator} {tag})*"
                return listed if form.get("at_least_one") else f"({listed})?"
        raise InvalidInputError(f"A format of type {reprlib.repr(kind)} is not supported.", _FIELD)

    def _sequence(self, elements: list[dict[str, Any]], ends: _Ends) -> str:
        """Has each element write the fixed string with which the next begins."""
        heads = [self._head(each) for each in elements]
        parts = [self._literal(heads[0])]
        for at, (element, head) in enumerate(zip(elements, heads, strict=True), 1):
            follows = ends if at == len(elements) else [heads[at]] if heads[at] else None
            if not head:
                parts.append(self._format(element, follows))
            else:
                parts.append(
                    self._tag(element, head, len(head), follows) if "begin" in element else self._ending(follows)
                )
        return " ".join(parts)

    def _head(self, form: dict[str, Any]) -> str:
        if form.get("type") in ("const_string", "token"):
            return self._string(form, "value")
        return self._string(form["begin"], "begin") if "begin" in form else ""

    def _tag(self, tag: dict[str, Any], begin: str, written: int, ends: _Ends) -> str:
        """Writes a tag, of whose `begin` the first `written` characters are already matched."""
        given, content = tag.get("end"), checks.mapping("content", tag.get("content"))
        own = [self._string(each, "end") for each in (given if isinstance(given, list) and given else [given])]
        opening = self._literal(rest := begin[written:])
        if content.get("type") == "json_schema":
            return f"{self._json(content, rest, opening, self._ending(own))} {self._ending(ends)}"
        if own == [""]:
            return f"{opening} {self._format(content, ends)}"
        if "" in own:
            checks.refuse("end", "either empty or a list of strings that are not", given)
        return f"{opening} {self._format(content, own)} {self._ending(ends)}"

    def _json(self, form: dict[str, Any], before: str, opening: str, closing: str) -> str:
        checks.one_of("style", form.get("style", "json"), ("json",))
        _refuse_options(form, "excludes")
        if form.get("any_order"):
            warn_ignored("any_order in a structural tag, whose keys come in the schema's order,")
        spaces = form.get("max_whitespace_cnt")
        spaces = None if spaces is None else checks.integer("max_whitespace_cnt", spaces, 0, _MAX_REPEATS)
        value, validated = self._json_value(form.get("json_schema"), spaces)
        body = f"{opening} {self._define('value', value)} {closing}"
        if not validated:
            return body
        self.captures.append((before, validated))
        return self._define("captured", body, f'[capture="{len(self.captures) - 1}"]')

    def _triggered(self, form: dict[str, Any], ends: _Ends) -> str:
        triggers = _strings(form, "triggers")
        stops, whole, after_text = [*triggers, *_strings(form, "excludes"), *(ends or ())], [], []
        for tag in _elements(form, "tags"):
            begin = checks.text("begin", tag.get("begin"))
            if not (trigger := next(filter(begin.startswith, triggers), None)):
                checks.refuse("begin", f"a string that starts with one of the triggers {triggers}", begin)
            text, written = self._text_into(begin, len(trigger), stops)
            rest = self._define("tag", self._tag(tag, begin, written, None))
            whole.append(f"{self._literal(begin[:written])} {rest}")
            after_text.append(f"{text} {rest}")
        first, later = lark.one_of(whole), lark.one_of(after_text)
        if form.get("stop_after_first"):
            once = f"{first if form.get('at_least_one') else later} {self._ending(ends)}"
            return once if form.get("at_least_one") else lark.one_of([once, self._last_text(stops, ends)])
        return f"{first if form.get('at_least_one') else ''} {later}* {self._last_text(stops, ends)}"

    def _dispatch(self, form: dict[str, Any], ends: _Ends) -> str:
        rules = [checks.listed("rules", each) for each in checks.listed("rules", form.get("rules"))]
        if any(len(rule) != 2 for rule in rules):
            checks.refuse("rules", "pairs of a string and a format", rules)
        tags = [{"begin": begin, "content": content, "end": ""} for begin, content in rules]
        as_tags = {"triggers": [begin for begin, _ in rules], "tags": tags, "excludes": form.get("excludes")}
        return self._triggered(as_tags | {"stop_after_first": not form.get("loop", True)}, ends)

    def _last_text(self, stops: Sequence[str], ends: _Ends) -> str:
        """Writes text that has none of the stops, and then its ending."""
        if ends is None:
            raise InvalidInputError("Free text must be followed by a fixed string, a tag, or the answer's end.", _FIELD)
        if not ends:
            return self._define("TEXT", _without(stops, _ANYTHING))
        texts = ((end, *self._text_into(end, len(end), [*stops, *ends])) for end in ends)
        return lark.one_of(f"{text} {self._literal(end[written:])}" for end, text, written in texts)

    def _text_into(self, string: str, trigger_length: int, stops: Sequence[str]) -> tuple[str, int]:
        """Writes text that runs into `string`. Returns it, and how many of the string's characters it includes."""
        lead = self._marker.split(string)[0][:trigger_length]
        text = f"/{_ANYTHING}{lark.escaped(lead)}/"
        if len(lead) < trigger_length:  # the control token that comes next ends the lexeme
            return self._define("TEXT", f"{text} & {_without(stops, _ANYTHING)}"), len(lead)
        terminal = self._define("TEXT", f"{text} & {_without(stops, '(?s:.+)')}")
        return self._define("through", terminal, "[lazy]"), len(lead)

    def _ending(self, ends: _Ends) -> str:
        return lark.one_of(map(self._literal, ends or [""]))

    def _literal(self, text: str) -> str:
        pieces = list(filter(None, self._marker.split(text)))
        self.marker_ids.update(self._markers[piece] for piece in pieces if piece in self._markers)
        written = (f"<[{self._markers[each]}]>" if each in self._markers else lark.literal(each) for each in pieces)
        return " ".join(written) or '""'

    def _string(self, given: Any, name: str) -> str:
        """Reads a string, a `const_string` format or a `token` format."""
        if not isinstance(given, dict):
            return checks.text(name, given)
        if given.get("type") == "const_string":
            return checks.text("value", given.get("value"))
        if not (isinstance(token := given.get("token"), int | str) and token in self._tokens):
            checks.refuse("token", "the id or the text of a control token", token)
        return self._tokens[token]

    def _define(self, name: str, body: str, attribute: str = "") -> str:
        name = f"{name}_{len(self._lines)}"
        self._lines.append(f"{name}{attribute}: {body}")
        return name


def _format_of(tag: Mapping[str, Any]) -> Any:
    if "structures" not in tag:
        return tag.get("format")
    tags = [
        each | {"content": {"type": "json_schema", "json_schema": each.get("schema")}}
        for each in _elements(tag, "structures")
    ]
    return {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}


def _elements(form: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    if not (elements := checks.listed(name, form.get(name))):
        checks.refuse(name, "a list that is not empty", elements)
    return [checks.mapping(name, each) for each in elements]


def _strings(form: Mapping[str, Any], name: str) -> list[str]:
    if "" in (strings := [checks.text(name, each) for each in checks.listed(name, form.get(name) or ())]):
        checks.refuse(name, "strings that are not empty", strings)
    return strings


def _refuse_options(form: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if form.get(name) not in (None, []):
            checks.unsupported(f"{name} in {form['type']}", "such option")


def _without(stops: Sequence[str], after: str) -> str:
    """Returns the body of a terminal for text in which no stop is followed by `after`."""
    stop = "|".join(map(lark.escaped, dict.fromkeys(stops)))
    return f"/{_ANYTHING}/ & ~/{_ANYTHING}(?:{stop}){after}/" if stops else f"/{_ANYTHING}/"
