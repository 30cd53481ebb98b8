"""Each format is compared with a regular expression for the same language, on every short text."""

import itertools
import re

import pytest

from benchmarks.schemas import allows, matcher_for
from outlast import InvalidInputError


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def schema(given, **more):
    return {"type": "json_schema", "json_schema": given, **more}


def without(*stops):
    return f"(?:(?!{'|'.join(stops)}).)*"


TEXT, ONE = {"type": "any_text"}, schema({"const": 1})
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag("<f", ONE, ">"), tag("<f>", const("f"), "")]}
LISTED = {"type": "tags_with_separator", "tags": [tag("<", ONE, "")], "separator": "f"}
CALL, FREE = "(?:<f1>|<f>f)", without("<f")
FORMATS = {
    "text": (TEXT | {"excludes": ["<f", "1"]}, without("<f", "1")),
    "text in a tag": (tag("<", TEXT, ["f>", "11"]), f"<{without('f>', '11')}(?:f>|11)"),
    "text before a string": ({"type": "sequence", "elements": [TEXT, const("<>"), ONE]}, f"{without('<>')}<>1"),
    "text before a tag": ({"type": "sequence", "elements": [TEXT, tag("<f", ONE, ">")]}, f"{FREE}<f1>"),
    "or": ({"type": "or", "elements": [ONE, {"type": "regex", "pattern": "f+>"}]}, "1|f+>"),
    "optional": (tag("<", {"type": "optional", "content": ONE}, ">"), "<1?>"),
    "star": ({"type": "star", "content": tag("<", TEXT, ">")}, "(?:<[^>]*>)*"),
    "plus": ({"type": "plus", "content": const("f1")}, "(?:f1)+"),
    "repeat": ({"type": "repeat", "min": 2, "max": 3, "content": const("f")}, "f{2,3}"),
    "repeat without end": ({"type": "repeat", "min": 2, "max": -1, "content": const("f")}, "f{2,}"),
    "grammar": (tag("<", {"type": "grammar", "grammar": 'root ::= "f" [1]*'}, ">"), "<f1*>"),
    "triggered": (TRIGGERED, f"(?:{FREE}{CALL})*{FREE}"),
    "at least one": (TRIGGERED | {"at_least_one": True}, f"{CALL}(?:{FREE}{CALL})*{FREE}"),
    "stop after first": (TRIGGERED | {"stop_after_first": True}, f"{FREE}{CALL}?"),
    "exactly one": (TRIGGERED | {"at_least_one": True, "stop_after_first": True}, CALL),
    "separated": (LISTED, "(?:<1(?:f<1)*)?"),
    "separated, just one": (LISTED | {"at_least_one": True, "stop_after_first": True}, "<1"),
    "dispatch": ({"type": "dispatch", "rules": [["<f", ONE]], "loop": False}, f"{FREE}(?:<f1)?"),
}
TEXTS = ["".join(each) for size in range(7) for each in itertools.product("<f1>", repeat=size)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_allows_its_language(frontend, name):
    form, pattern = FORMATS[name]
    start = matcher_for(frontend.enforce(structural_tag={"type": "structural_tag", "format": form}))
    assert [text for text in TEXTS if allows(start, text) != bool(re.fullmatch(pattern, text))] == []


def test_the_older_spelling_validates_each_value_against_its_own_tags_schema(frontend):
    structures = [
        {"begin": f"<function={name}>", "schema": {"type": "array", "not": {"const": [number]}}, "end": "</function>"}
        for number, name in enumerate("ab")
    ]
    enforced = frontend.enforce(structural_tag={"structures": structures, "triggers": ["<function="]})
    valid = "Só: <function=a>[1]</function> and <function=b>[0]</function>."
    assert (allows(matcher_for(enforced), valid), frontend.miss(enforced, valid)) == (True, None)
    assert not allows(matcher_for(enforced), "<function=c>[]</function>")
    assert "(not)" in frontend.miss(enforced, f"{valid}<function=b>[1]</function>")


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (None, "type None"),
        ({"type": "any_tokens"}, "any_tokens"),
        ({"type": "token", "token": 5}, "control token"),
        (TEXT | {"max_tokens": 5}, "max_tokens"),
        (schema({}, style="qwen_xml"), "style"),
        (schema({"properties": {"a": {"type": "text"}}}), "at a, type"),
        (schema(None), "a schema must be"),
        (TRIGGERED | {"triggers": ["<g"]}, "one of the triggers"),
        ({"type": "sequence", "elements": [TEXT, ONE]}, "must be followed"),
        ({"type": "regex", "pattern": "("}, "regex"),
    ],
)
def test_a_refusal_names_the_cause(frontend, form, cause):
    with pytest.raises(InvalidInputError, match=cause) as caught:
        frontend.enforce(structural_tag={"format": form})
    assert caught.value.parameter == "it"
