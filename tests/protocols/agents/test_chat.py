import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.agents import SCHEMAS, TEMPLATES, WEATHER, hermes_call, tools

pytestmark = pytest.mark.slow

ASK = {"model": "m", "messages": [{"role": "user", "content": "Rain?"}]}
ARGUMENTS = '{"city": "Zürich", "days": 2}'
CALL = hermes_call("weather", ARGUMENTS)
SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Forecast(pydantic.BaseModel):
    city: Literal["Zürich", "007"]
    rain: bool


def whole_and_streamed(client, **request):
    with client.chat.completions.stream(**ASK, **request) as stream:
        streamed = stream.get_final_completion()
    return [client.chat.completions.create(**ASK, **request).choices[0], streamed.choices[0]]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def test_reasoning_text_and_parallel_calls(client, say):
    say(*[f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}\n{hermes_call('clock', '{}')}"] * 2)
    for choice in whole_and_streamed(client, tools=tools("weather", "clock")):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "One moment.")
        assert (calls_of(choice), choice.finish_reason) == ([("weather", ARGUMENTS), ("clock", "{}")], "tool_calls")
        assert len({call.id for call in message.tool_calls}) == 2


def test_a_call_that_is_cut_short_says_so(client, say):
    say(CALL)
    [choice] = client.chat.completions.create(**ASK, tools=tools("weather"), max_tokens=40).choices
    [(_, arguments)] = calls_of(choice)
    assert (choice.finish_reason, arguments) == ("length", ARGUMENTS[: len(arguments)])


def test_none_reads_no_call(client, say):
    say(CALL)
    [choice] = client.chat.completions.create(**ASK, tools=tools("weather"), tool_choice="none").choices
    assert (calls_of(choice), choice.finish_reason, ARGUMENTS in choice.message.content) == ([], "stop", True)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("named", [False, True])
def test_a_random_model_makes_valid_forced_calls(client, template, named):
    choice = {"type": "function", "function": {"name": "weather"}} if named else "required"
    request = {"tools": tools("weather", "clock"), "tool_choice": choice, "n": 8, "seed": 0, "temperature": 2}
    extra = NO_THINKING | {"chat_template": TEMPLATES[template] + "</think>"}
    for each in client.chat.completions.create(**ASK, **request, extra_body=extra).choices:
        assert (each.finish_reason, each.message.content) == ("stop" if named else "tool_calls", None)
        assert not named or [name for name, _ in calls_of(each)] == ["weather"]
        for name, arguments in calls_of(each):
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def test_a_strict_tool_allows_text_and_right_calls_only(client, say):
    request = ASK | {"tools": tools("weather", strict=True)}
    say("No tool is needed.", f"<think>Hm.</think>\n\nWell.\n{CALL}", CALL.replace("2", "20"))
    assert client.chat.completions.create(**request).choices[0].message.content == "No tool is needed."
    assert calls_of(client.chat.completions.create(**request).choices[0]) == [("weather", ARGUMENTS)]
    with pytest.raises(openai.BadRequestError, match="No token is left"):
        client.chat.completions.create(**request)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_strict_tool_allows_text_in_each_format(client, say, template):
    say("A <b> or [c], {d}.")
    extra = {"chat_template": TEMPLATES[template]}
    reply = client.chat.completions.create(**ASK, tools=tools(*SCHEMAS, strict=True), extra_body=extra)
    assert reply.choices[0].message.content == "A <b> or [c], {d}."


def test_tools_beside_a_schema_allow_either(client, say):
    say(CALL, ARGUMENTS)
    request = ASK | {"tools": tools("weather"), "response_format": SCHEMA_FORMAT}
    assert calls_of(client.chat.completions.create(**request).choices[0]) == [("weather", ARGUMENTS)]
    assert client.chat.completions.create(**request).choices[0].message.content == ARGUMENTS


@pytest.mark.parametrize(
    ("variables", "thought", "reasoning"),
    [
        ({}, "<think>{no JSON</think>\n\n", "{no JSON"),
        ({}, "", None),
        ({"opens_thinking": True}, "{no JSON</think>\n\n", "{no JSON"),
        ({"enable_thinking": False}, "", None),
    ],
)
def test_a_grammar_starts_after_the_reasoning(client, say, variables, thought, reasoning):
    say(thought + ARGUMENTS, thought + "No JSON")
    request = ASK | {"response_format": SCHEMA_FORMAT, "extra_body": {"chat_template_kwargs": variables}}
    message = client.chat.completions.create(**request).choices[0].message
    assert (getattr(message, "reasoning", None), message.content) == (reasoning, ARGUMENTS)
    with pytest.raises(openai.BadRequestError, match="No token is left"):
        client.chat.completions.create(**request)


def test_parse_with_pydantic_models(client):
    request = ASK | {"extra_body": NO_THINKING, "seed": 0}
    assert (
        type(client.chat.completions.parse(**request, response_format=Forecast).choices[0].message.parsed) is Forecast
    )
    reply = client.chat.completions.parse(
        **request, tools=[openai.pydantic_function_tool(Forecast)], tool_choice="required"
    )
    assert type(reply.choices[0].message.tool_calls[0].function.parsed_arguments) is Forecast


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["7"]},
        {"guided_regex": "7"},
        {"guided_grammar": 'root ::= "7"'},
        {"guided_json": {"const": 7}},
        {"structured_outputs": {"regex": "7"}},
    ],
    ids=str,
)
def test_each_spelling_on_completions(client, fields):
    assert client.completions.create(model="m", prompt="A", max_tokens=99, extra_body=fields).choices[0].text == "7"


def test_bad_and_explosive_schemas_fail_alone(client):
    bad = [
        ({"guided_json": {"type": "text"}}, "type"),
        ({"guided_json": {"type": "array", "uniqueItems": "yes"}}, "uniqueItems"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value can meet"),
        ({"guided_regex": "(a"}, "regex"),
        ({"guided_grammar": "start: " + "(" * 50_000}, "cannot be enforced"),
    ]

    def refused(fields, cause):
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            client.chat.completions.create(**ASK, extra_body=fields, stream=True)
        return caught.value.param

    endless = client.chat.completions.create(**ASK, max_tokens=900, stream=True, extra_body={"ignore_eos": True})
    with endless, ThreadPoolExecutor() as pool:
        assert list(pool.map(refused, *zip(*bad, strict=True))) == [next(iter(fields)) for fields, _ in bad]
        assert list(endless)[-1].choices[0].finish_reason == "length"
