"""A model's slip is read as what was plainly meant, or comes back as text. It never becomes another call."""

import time
import timeit
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from outlast.frontend.replies import formats
from outlast.frontend.replies.literals import decoded
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.thinking import GEMMA, GRANITE, HARMONY, MISTRAL, THINK, Thinking, tags_of
from tests.frontend.replies.test_round_trip import CODE, TEMPLATES
from tests.support.calls import abilities_of, expecting, read, streamed, template, written

SHIP, CLOCK = ("ship", {"to": "Ada", "count": 2}), ("clock", {})
TO, COUNT = "<parameter=to>\nAda\n", "<parameter=count>\n2\n"
END = "</parameter>\n"
XML = f"<tool_call>\n<function=ship>\n{TO}{END}{COUNT}{END}</function>\n</tool_call>"
JSON = '{"to": "Ada", "count": 2}'
GEMMA_CALL = "<|tool_call>call:clock{}<tool_call|>"


def lfm(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        ("qwen3_xml", XML.replace(END, "", 1), [SHIP]),
        ("qwen3_xml", XML.replace(END, "") + "\n" + XML, [SHIP, SHIP]),
        ("qwen3_xml", XML.replace(END, "").replace("</function>\n", ""), [SHIP]),
        ("qwen3_xml", XML.replace("\n", "").replace("</parameter>", ""), [SHIP]),
        ("qwen3_xml", XML.removesuffix("</function>\n</tool_call>"), [SHIP]),
        ("qwen3_xml", "So\n" + XML.removeprefix("<tool_call>"), ["So", SHIP]),
        ("qwen3_xml", "<function=clock>\n</function> Done", [CLOCK, "Done"]),
        ("qwen3_xml", XML.replace("</function>", "</function>\n<function=clock>\n</function>"), [SHIP, CLOCK]),
        ("qwen3_xml", f"<tool_call><function=ship>{JSON}</function></tool_call>", [SHIP]),
        ("qwen3_xml", f'<tool_call>{{"name": "ship", "arguments": {JSON}}}</tool_call>', [SHIP]),
        (
            "glm47",
            "<tool_call>ship<arg_key>to</arg_key><arg_value>Ada\n<arg_key>count</arg_key><arg_value>2</tool_call>",
            [SHIP],
        ),
        ("hermes", '<tool_call>[{"name": "clock", "arguments": null}]</tool_call>', [CLOCK]),
        ("mistral", f"[TOOL_CALLS]ship{JSON}", [SHIP]),
        ("deepseek_v31", f"<\uff5ctool▁call▁begin\uff5c>ship<\uff5ctool▁sep\uff5c>{JSON}", [SHIP]),
        ("lfm2", '<|tool_call_start|>ship(to = "Ada", count=2,)', [SHIP]),
        ("lfm2", f"{lfm('clock()')} And {lfm('clock()')} Done", [CLOCK, "And", CLOCK, "Done"]),
        (
            "lfm2",
            lfm(r"ship(to='''a\n'b' \u00e9''', tags=['x',], fragile=true)"),
            [("ship", {"to": "a\n'b' é", "tags": ["x"], "fragile": True})],
        ),
        ("lfm2", lfm(r"ship(to='C:\temp\docs')"), [("ship", {"to": r"C:\temp\docs"})]),
        ("lfm2", lfm("clock(), ship('Ada')"), [CLOCK, "ship('Ada')]<|tool_call_end|>"]),
        ("openai", "<|channel|>commentary to=assistant<|message|>Hello", ["Hello"]),
        ("openai", " to=assistant<|channel|>analysis<|message|>Hm", [("reasoning", "Hm")]),
        ("openai", f" to=assistant<|channel|>commentary to=functions.ship<|message|>{JSON}", [SHIP]),
        ("openai", " to=functions.ship<|end|><|start|>assistant<|channel|>final<|message|>Hello", ["Hello"]),
        ("openai", "<|channel|>final Hello", ["Hello"]),
    ],
)
def test_what_was_plainly_meant(parser, text, expected):
    assert read(expecting(parser), text) == expected


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_xml", "<tool_call>\n<function=ship>\nto: Ada\n</function>\n</tool_call>"),
        ("qwen3_xml", XML.replace("<parameter=to>", "<parameter=to")),
        ("qwen3_xml", XML.replace("<parameter=to>", '<parameter name="to">')),
        ("qwen3_xml", XML.replace("ship>", "ship")),
        ("qwen3_xml", "Write <function=NAME></function>."),
        ("glm47", "<tool_call>ship(to='Ada')</tool_call>"),
        ("glm47", "<tool_call>ship<arg_key>to</arg_key>Ada</tool_call>"),
        ("hermes", f'<tool_call>{{"name": "ship"}}, "arguments": {JSON}}}</tool_call>'),
        ("gemma4", '<|tool_call>call:ship(to="Ada")<tool_call|>'),
        ("mistral", '[TOOL_CALLS]I will ship it[ARGS]{"to": "Ada"}'),
        ("lfm2", lfm("ship(to=name(), count=2)")),
        ("lfm2", lfm("ship(to='Ada', count=1 + 1)")),
        ("lfm2", lfm("ship(to='Ada', to='Bo')")),
        ("lfm2", lfm(r"ship(tags=['\ud800'])")),
        ("pythonic", "[print(end='')]"),
        ("xlam", '[{"name": "Ada"}]'),
    ],
)
def test_anything_else_is_text(parser, text):
    assert read(expecting(parser), text) == [text]


@pytest.mark.parametrize("parser", TEMPLATES)
def test_a_reply_that_is_cut_short_never_looks_like_another_call(parser):
    call, name = ("ship", CODE | {"to": "print('a')"}), TEMPLATES[parser][0]
    text, expected = written(name, [call]), expecting(parser, source=template(name))
    for at in range(len(text)):
        reply = Reply(expected)
        reply.read(text[:at], "length")
        assert [decoded(each.text) for each in reply.calls] in ([], [None], [call[1]]), text[:at]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "94107", "94107"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "minLength": 1}, '"a"', '"a"'),
        ({"$ref": "#/$defs/text"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/properties/other/anyOf/0"}]}, "[1]", "[1]"),
        ({"enum": ["1", "None", None]}, "None", "None"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "1"}, "1", "1"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "3.10", "3.10"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "3", 3),
        ({"type": ["string", "array"]}, "true", "true"),
        ({"type": "number"}, " 3.10 ", 3.1),
        ({"type": "BOOLEAN"}, "False", False),
        ({"type": "object"}, "{'a': [None, 'it\\'s']}", {"a": [None, "it's"]}),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
        ({"type": [{}], "enum": 1, "anyOf": 1, "$ref": 1}, "1", 1),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    definitions = {"text": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]}}
    root = {"properties": {"x": schema, "other": {"anyOf": [{"type": "string"}]}}, "$defs": definitions}
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n{END}</function>\n</tool_call>"
    [(_, arguments)] = read(expecting("qwen3_xml", schemas={"f": root}), call)
    assert (arguments["x"], type(arguments["x"])) == (value, type(value))


@pytest.mark.parametrize(
    "root", [{"oneOf": [{"properties": {"x": {"type": "string"}}}]}, {"additionalProperties": {"type": "string"}}]
)
def test_a_schema_may_give_the_type_outside_its_properties(root):
    call = "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"
    assert read(expecting("glm47", schemas={"f": root}), call) == [("f", {"x": "1"})]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n{XML}", [("reasoning", "Hm."), SHIP]),
        (f"Hm.\n{XML}\n{XML}\n</think>\n\n", [("reasoning", "Hm."), SHIP, SHIP]),
        (f"{XML}</think>On it.", ["On it.", SHIP]),
        (f"Say {XML} No.</think>Yes", [("reasoning", f"Say {XML} No."), "Yes"]),
        (f"{XML} No: <function=clock></function>", [("reasoning", f"{XML} No:"), CLOCK]),
        (f"{XML}</think>{XML}", [("reasoning", XML), SHIP]),
        (f"<tool_call><function=ship>{TO}</think>Yes", [("reasoning", f"<tool_call><function=ship>{TO}"[:-1]), "Yes"]),
        (XML.replace("ship", "example"), [("reasoning", XML.replace("ship", "example"))]),
    ],
)
def test_calls_that_end_the_reasoning_count_unless_the_answer_makes_its_own(text, expected):
    assert read(expecting("qwen3_xml", Thinking.BEGUN), text) == expected


def test_a_call_in_the_reasoning_does_not_count_if_it_is_unchecked_or_the_reply_is_cut_short():
    assert read(expecting("qwen3_xml", Thinking.BEGUN, strict=True), f"{XML}</think>") == [("reasoning", XML)]
    assert read(expecting("qwen3_xml", Thinking.BEGUN), XML, "length") == [("reasoning", XML)]


@pytest.mark.parametrize(
    "parser", [parser for parser in TEMPLATES if parser not in ("openai", "llama3_json", "pythonic", "xlam")]
)
def test_every_marked_format_is_found_in_the_reasoning(parser):
    name = TEMPLATES[parser][0]
    text = "Hm.\n" + written(name, [SHIP]).removesuffix("<|message_sep|>\n\n") + "</think>"
    assert read(expecting(parser, Thinking.BEGUN, source=template(name)), text) == [("reasoning", "Hm."), SHIP]


@pytest.mark.parametrize(
    ("state", "text", "expected"),
    [
        (Thinking.OFF, "<|channel>thought\nHm.<channel|>Yes", [("reasoning", "Hm."), "Yes"]),
        (Thinking.OFF, "<channel|>Yes", ["Yes"]),
        (Thinking.OPTIONAL, "<|channel>thought<channel|>Yes", ["Yes"]),
        (Thinking.OPTIONAL, "thought\nHm.<channel|>Yes", [("reasoning", "Hm."), "Yes"]),
        (Thinking.OPTIONAL, "thought\nis free", ["thought\nis free"]),
        (
            Thinking.BEGUN,
            "A<channel|>B<|channel>thought\nC<channel|>D",
            [("reasoning", "A"), "B", ("reasoning", "C"), "D"],
        ),
    ],
)
def test_the_thought_of_gemma_is_never_content(state, text, expected):
    for reply in (ReplyFormat(state, GEMMA), expecting("gemma4", state, GEMMA)):
        assert read(reply, text) == expected
        assert reply.marker_ids(SimpleNamespace(marker_id={GEMMA.open: 1, GEMMA.close: 2}.get)) == {1, 2}


def test_gemma_may_think_between_calls_and_call_while_it_thinks():
    text = f"{GEMMA_CALL}<|channel>thought\nHm.{GEMMA_CALL}"
    assert read(expecting("gemma4", tags=GEMMA), text) == [CLOCK, ("reasoning", "Hm."), CLOCK]


def test_an_answer_under_a_grammar_is_left_whole():
    text = '{"a": "<|channel>thought <function=clock></function>"}'
    assert read(replace(expecting("qwen3_xml", tags=GEMMA), is_constrained=True), text) == [text]


@pytest.mark.parametrize(
    ("name", "tokens", "tags"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", MISTRAL.markers, MISTRAL),
        ("NVIDIA-Nemotron-Nano-v2", MISTRAL.markers, THINK),
        ("ibm-granite-granite-3.3-2B-Instruct", (), THINK),
    ],
)
def test_the_tags_are_those_that_the_template_writes(name, tokens, tags):
    assert tags_of(dict.fromkeys(tokens, 1).get, template(name)) == tags
    assert tags.open in template(name)
    assert read(ReplyFormat(Thinking.OPTIONAL, tags), f"{tags.open}Hm.{tags.close}Yes") == [("reasoning", "Hm."), "Yes"]


def test_granite_3():
    source = template("ibm-granite-granite-3.3-2B-Instruct")
    expected = ReplyFormat.of(Thinking.OPTIONAL, THINK, None, source, abilities_of(source), None)
    assert read(expected, "<think>Hm.</think><response>Yes</response>") == [("reasoning", "Hm."), "Yes"]
    assert read(expected, "<response>Yes</response>") == ["<response>Yes</response>"]
    older = ReplyFormat(Thinking.OPTIONAL, tags_of({}.get, f"Write your thoughts after '{GRANITE.open}'"))
    assert read(older, "Here is my thought process:\nHm.\nHere is my response:\nYes") == [("reasoning", "Hm."), "Yes"]


@pytest.mark.parametrize("parser", TEMPLATES)
@settings(max_examples=25)
@given(st.data(), st.sampled_from(Thinking), st.sampled_from(["stop", "length"]))
@pytest.mark.slow
def test_a_damaged_call_reads_alike_whole_and_streamed(parser, data, state, finish_reason):
    name, tags = TEMPLATES[parser][0], {"gemma4": GEMMA, "openai": HARMONY}.get(parser, THINK)
    text = written(name, [("ship", CODE)]) * 2
    for _ in range(2):
        at, insert = data.draw(st.integers(0, len(text))), [*tags.markers, *formats.BY_NAME[parser].markers, *" \n'"]
        text = text[:at] + data.draw(st.sampled_from(["", *insert])) + text[at + data.draw(st.integers(0, 14)) :]
    expected = expecting(parser, state, tags, source=template(name))
    assert streamed(expected, list(text), finish_reason) == streamed(expected, [text], finish_reason)


@pytest.mark.parametrize(
    ("parser", "start", "unit"),
    [
        ("qwen3_xml", "<tool_call><function=ship><parameter=to>\n", "</parameter> <parameter=x> "),
        ("qwen3_xml", "<tool_call><function=ship><parameter=tags>\n", "\\'\\' , "),
        ("qwen3_xml", "", "<function=clock></function>"),
        ("lfm2", "<|tool_call_start|>[ship(to='", "'  ,  ) "),
        ("lfm2", "<|tool_call_start|>[", "ship(to='it's'), "),
    ],
)
def test_time_grows_with_the_length_alone(parser, start, unit):
    def seconds(count):
        expected, pieces = expecting(parser, Thinking.BEGUN), [start, *[unit] * count, "\n</parameter></function>"]
        return timeit.timeit(lambda: streamed(expected, pieces), timer=time.thread_time, number=1)

    assert seconds(3200) < 24 * seconds(400)
