"""Schemas against their own libraries' verdicts. Answers are random walks over the grammar."""

import datetime
import enum
import itertools
import json
import random
import re
import socket
import subprocess
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks.schemas import allows, judge, matcher_for, random_answer
from outlast import InvalidInputError
from outlast.frontend.grammar.schemas import formats, patterns


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def answers(frontend, schema, count=20):
    """Returns random answers, each with the reason for which it would be reported as an error."""
    enforced, rng = frontend.enforce(json=schema, disable_any_whitespace=True), random.Random(0)
    start = matcher_for(enforced)
    texts = filter(None, (random_answer(start, rng) for _ in range(count)))
    return [(text, frontend.miss(enforced, text)) for text in texts]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: bool = False


class Fork(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    left: "Tree"


Tree = Annotated[Leaf | Fork, pydantic.Field(discriminator="kind")]
PYDANTIC = {
    "UUID4": pydantic.UUID4,
    "Path": Path,
    "set": set[Colour],
    "dict by enum": dict[Colour, bool],
    "dict by literal": dict[Literal["a", "b"], bool],
    "dict by UUID": dict[pydantic.UUID4, bool],
    "dict by short string": dict[Annotated[str, pydantic.Field(max_length=2)], bool],
    "discriminated union": Tree,
    "date": datetime.date,
    "datetime": pydantic.AwareDatetime,
    "tuple": tuple[bool, Colour],
    "secret": pydantic.SecretStr,
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_reads_every_answer_to_its_schema(frontend, name):
    model = pydantic.create_model("Model", x=(PYDANTIC[name], ...), __config__={"extra": "forbid"})
    found = answers(frontend, model)
    valid = [model.model_validate_json(text) for text, miss in found if not miss]
    assert len(valid) >= (10 if name == "set" else len(found)) >= 10


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$"  # with the lookaheads that zod uses
FLAGS = {"type": "object", "properties": {name: {"type": "boolean"} for name in "abc"}, "additionalProperties": False}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
NODE = {"type": "object", "properties": {"next": {"type": "object", "$ref": "#"}}, "additionalProperties": False}
# Each has whether the grammar alone keeps every answer valid, or None if that is up to chance.
SCHEMAS = {
    "oneOf that overlaps": ({"type": "integer", "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}], "minimum": 0}, False),
    "oneOf of required": (FLAGS | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]}, True),
    "dependencies": (FLAGS | DRAFT_7 | {"dependencies": {"a": ["b"], "c": {"required": ["a"]}}}, True),
    "dependentRequired": (FLAGS | {"dependentRequired": {"a": ["c"]}}, True),
    "not required": (FLAGS | {"not": {"required": ["a", "b"]}}, True),
    "not a value": ({"enum": [1, 2, 3], "not": {"const": 2}}, False),
    "if": (FLAGS | {"if": {"properties": {"a": {"const": True}}}, "then": {"required": ["b"]}, "else": False}, True),
    "uniqueItems": ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, False),
    "contains": ({"type": "array", "items": {"type": "boolean"}, "contains": {"const": True}}, False),
    "propertyNames": ({"type": "object", "propertyNames": {"pattern": "^x-[a-c]$"}}, True),
    "unevaluatedProperties": ({"type": "object", "properties": {"a": {}}, "unevaluatedProperties": False}, True),
    "minProperties": (FLAGS | {"minProperties": 2}, False),
    "overlapping patterns": (
        {"type": "object", "patternProperties": {"^a.?$": {"enum": [1, 2]}, "^ab?$": {"enum": [2, 3]}}}
        | {"additionalProperties": False},
        False,
    ),
    "lookahead for an email": ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, True),
    "lookahead for a password": ({"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d)\w{3,6}$"}, True),
    "backreference": ({"type": "string", "pattern": r"^([ab])\1$", "maxLength": 2, "not": {"pattern": "c"}}, None),
    "unknown format": ({"type": "string", "format": "colour", "maxLength": 3}, True),
    "draft 4": (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, True),
    "tuple": (DRAFT_7 | {"type": "array", "items": [{"const": 1}], "additionalItems": False}, True),
    "anchor": ({"$ref": "#few", "$defs": {"a": {"$anchor": "few", "enum": [1, 2]}}}, True),
    "impossible definition": (
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/never"}}, "$defs": {"never": {"not": {}}}},
        True,
    ),
    "recursion with siblings": (NODE, None),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_answer_is_an_error_exactly_if_it_is_invalid(frontend, name):
    schema, is_held = SCHEMAS[name]
    found = answers(frontend, schema, 40)
    assert len(found) >= 20
    assert [text for text, miss in found if bool(miss) != bool(judge(schema, text))] == []
    assert is_held is None or all(not miss for _, miss in found) == is_held


@pytest.mark.parametrize("name", [name for name, (schema, _) in SCHEMAS.items() if FLAGS.items() <= schema.items()])
def test_every_valid_object_is_within_reach(frontend, name):
    schema = SCHEMAS[name][0]
    start = matcher_for(frontend.enforce(json=schema))
    choices = itertools.product([None, True, False], repeat=3)
    texts = [compact({key: each for key, each in zip("abc", row, strict=True) if each is not None}) for row in choices]
    valid = [text for text in texts if not judge(schema, text)]
    assert 0 < len(valid) < len(texts)
    assert [text for text in valid if not allows(start, text)] == []


def test_a_schema_that_the_grammar_holds_needs_no_validation(frontend):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"format": "path"}}
    assert frontend.enforce(json=record).validation is None


@pytest.mark.parametrize(
    ("keywords", "order"),
    [(("properties", "allOf"), "bac"), (("allOf", "properties"), "cba"), (("additionalProperties", "allOf"), "bac")],
)
def test_keys_come_in_the_schemas_order(frontend, keywords, order):
    values = {"properties": {"b": {}, "a": {}}, "allOf": [{"properties": {"c": {}}}], "additionalProperties": {}}
    schema = {keyword: values[keyword] for keyword in (*keywords, "properties")} | {"required": ["a", "b", "c"]}
    start = matcher_for(frontend.enforce(json=schema))
    orders = map("".join, itertools.permutations("abc"))
    assert [each for each in orders if allows(start, compact(dict.fromkeys(each, 1)))] == [order]


def test_a_schema_cannot_switch_its_own_keywords_off(frontend):
    enforced = frontend.enforce(json={"not": {"const": 1}, "x-guidance": {"lenient": True}})
    assert "(not)" in frontend.miss(enforced, "1")


def test_a_miss_names_the_place_and_the_keyword(frontend):
    enforced = frontend.enforce(
        json={"properties": {"rows": {"items": {"properties": {"tags": {"uniqueItems": True}}}}}}
    )
    assert re.search(
        r"at rows\[1\]\.tags, .*uniqueItems", frontend.miss(enforced, '{"rows": [{}, {"tags": [1, 1.0]}]}')
    )


def test_a_pattern_that_backtracks_without_end_is_an_error(frontend):
    enforced = frontend.enforce(json={"type": "string", "pattern": r"^(?=a)(a|aa)+\1$"})
    assert "could not be validated" in frontend.miss(enforced, compact("a" * 60 + "b"))
    assert frontend.miss(enforced, '"aa"') is None


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ({"type": "text"}, "type must be"),
        ({"$ref": "#/nowhere"}, "'#/nowhere' is not within"),
        ({"type": "string", "pattern": "(a"}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value can meet"),
        ("string", "must be an object"),
    ],
)
def test_a_refusal_names_the_property(frontend, inner, cause):
    outer = {"type": "object", "properties": {"fine": {}, "size": inner}, "required": ["size"]}
    schema = {"type": "object", "properties": {"box": {"$ref": "#/$defs/box"}}, "required": ["box"]}
    with pytest.raises(InvalidInputError, match=rf"at box\.size, .*{cause}"):
        frontend.enforce(json=schema | {"$defs": {"box": outer}})


def test_nothing_is_fetched(frontend, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for schema in ({"$ref": url}, {"not": {"$ref": url}}, {"$ref": file.as_uri()}):
            with pytest.raises(InvalidInputError, match="nothing is fetched"):
                frontend.enforce(json=schema)
        unused = {"$schema": url, "$id": url, "$defs": {"a": {"$ref": f"{url}.2"}}, "uniqueItems": True}
        assert frontend.miss(frontend.enforce(json=unused), "[1,1]")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_date_pattern_is_the_calendar():
    def exists(*date):
        try:
            return bool(datetime.date(*date))
        except ValueError:
            return False

    dates = [*itertools.product([2023, 2024], range(14), range(33)), *((year, 2, 29) for year in range(10_000))]
    matches = re.compile(formats.PATTERNS["date"]).match
    assert [date for date in dates if bool(matches("{:04}-{:02}-{:02}".format(*date))) != exists(*date)] == []


def test_rewritten_patterns_match_what_the_original_does():
    rng = random.Random(0)
    pieces = [
        "a",
        "b*",
        "[a{]",
        "{",
        "a{,2}",
        r"\b",
        "(?=a)",
        "(?!b|(a))",
        "(?<!a)",
        "(a|b)",
        r"\1",
        "|",
        "^",
        "$",
        ".",
    ]
    texts = ["".join(each) for size in range(4) for each in itertools.product("ab{", repeat=size)]
    for _ in range(400):
        pattern = rng.choice(["^", "(a?)"]) + "".join(rng.choices(pieces, k=4))
        try:
            matching = list(filter(re.compile(pattern).search, texts))
        except re.error:
            continue
        assert list(filter(re.compile(patterns.portable(pattern)).search, texts)) == matching, pattern
        assert all(re.search(each, text) for each in patterns.regular(pattern) for text in matching), pattern


ZOD = """
import * as z from "zod";
import fs from "fs";
const tree = z.object({size: z.int(), get parts() { return z.array(tree) }});
const types = {
  email: z.email(), uuid: z.uuid(), time: z.iso.datetime(), span: z.iso.duration(), host: z.hostname(), ip: z.ipv4(),
  base64: z.base64(), record: z.record(z.string(), z.boolean()),
  byEnum: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  byPattern: z.record(z.string().regex(/^x-[a-z]+$/), z.int()), tree, never: z.never().optional(),
  union: z.discriminatedUnion("k", [z.object({k: z.literal("a"), n: z.int()}), z.object({k: z.literal("b")})]),
  password: z.string().regex(/^(?=.*[A-Z])(?=.*\\d).{8,}$/), framed: z.string().startsWith("a.").endsWith("z"),
};
const answers = JSON.parse(fs.readFileSync(0)), each = make =>
  Object.fromEntries(Object.entries(types).map(([name, x]) => [name, make(z.object({x}), name)]));
console.log(JSON.stringify(answers
  ? each((type, name) => answers[name].filter(text => !type.safeParse(JSON.parse(text)).success))
  : each(type => z.toJSONSchema(type))));
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", ["4.1.12", "4.6.7"])
def test_zod_reads_every_answer_to_its_schemas(frontend, tmp_path, version):
    def zod(given):
        command = ["node", "--input-type=module", "--eval", ZOD]
        return json.loads(subprocess.check_output(command, input=json.dumps(given), cwd=tmp_path, text=True))

    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, f"zod@{version}"], check=True)
    valid = {name: [text for text, miss in answers(frontend, each) if not miss] for name, each in zod(None).items()}
    assert [name for name, texts in valid.items() if len(texts) < 10] == []
    assert {name: texts for name, texts in zod(valid).items() if texts} == {}
