"""Gemma 4's and gpt-oss's reasoning and calls, with no flag."""

import json

import jsonschema
import openai
import pytest

from tests.protocols.agents.test_chat import ARGUMENTS, ASK, SCHEMA_FORMAT, calls_of, whole_and_streamed
from tests.support.agents import DIALECTS, SCHEMAS, tools

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("stage", DIALECTS, indirect=True)]

SAYINGS = {
    "gemma 4": {
        "thought": "<|channel>thought\nHm.\n<channel|>",
        "answer": "",
        "call": '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|>',
        "strict call": f"<|tool_call>call:weather{ARGUMENTS}<tool_call|>",
    },
    "harmony": {
        "thought": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "answer": "<|channel|>final<|message|>",
        "call": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "strict call": f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
    },
}


@pytest.fixture
def words(request):
    return SAYINGS[request.node.callspec.params["stage"]]


def test_reasoning_and_then_text(client, say, words):
    say(*[f"{words['thought']}{words['answer']}Dry."] * 2)
    assert [(each.message.reasoning, each.message.content) for each in whole_and_streamed(client)] == [
        ("Hm.", "Dry.")
    ] * 2


def test_reasoning_and_then_a_call(client, say, words):
    say(*[words["thought"] + words["call"]] * 2)
    for choice in whole_and_streamed(client, tools=tools("weather")):
        assert (choice.message.reasoning, choice.message.content or "", choice.finish_reason) == (
            "Hm.",
            "",
            "tool_calls",
        )
        assert calls_of(choice) == [("weather", ARGUMENTS)]


def test_a_grammar_starts_after_the_reasoning(client, say, words):
    lead = words["thought"] + words["answer"]
    say(lead + ARGUMENTS, lead + "No JSON")
    assert client.chat.completions.create(**ASK, response_format=SCHEMA_FORMAT).choices[0].message.content == ARGUMENTS
    with pytest.raises(openai.BadRequestError, match="No token is left"):
        client.chat.completions.create(**ASK, response_format=SCHEMA_FORMAT)
    say(lead + ARGUMENTS)
    reply = client.chat.completions.create(**ASK, response_format=SCHEMA_FORMAT, tools=tools("note"))
    assert reply.choices[0].message.content == ARGUMENTS


def test_a_strict_tool_allows_text_and_right_calls_only(client, say, words):
    request, call = ASK | {"tools": tools("weather", strict=True)}, words["thought"] + words["strict call"]
    say(f"{words['thought']}{words['answer']}Dry.", call, call.replace("2", "20"))
    assert client.chat.completions.create(**request).choices[0].message.content == "Dry."
    assert calls_of(client.chat.completions.create(**request).choices[0]) == [("weather", ARGUMENTS)]
    with pytest.raises(openai.BadRequestError, match="No token is left"):
        client.chat.completions.create(**request)


def test_a_random_model_makes_valid_forced_calls(client):
    request = {"tools": tools("weather", "clock"), "tool_choice": "required", "n": 16, "seed": 0, "max_tokens": 300}
    choices = client.chat.completions.create(**ASK, **request).choices
    ended = [each for each in choices if each.finish_reason != "length"]  # the others are still reasoning
    assert len(ended) > 4
    assert {(each.finish_reason, each.message.content) for each in ended} == {("tool_calls", None)}
    for name, arguments in (call for each in ended for call in calls_of(each)):
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
