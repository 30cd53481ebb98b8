"""Responses and Messages, and that they agree with chat."""

import asyncio
import itertools
import json
import re

import agents
import anthropic
import httpx
import openai
import pydantic
import pytest

from benchmarks.launch import launch
from tests.protocols.agents.test_chat import ARGUMENTS, CALL, Forecast
from tests.support.agents import WEATHER, hermes_call, tools
from tests.support.vision import data_url, noise, saved

pytestmark = pytest.mark.slow

FULL_REPLY = f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}"
QUESTION = {"role": "user", "content": "Rain?"}
RESPONSES = {"model": "m", "tools": [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]}
MESSAGES = {"model": "m", "max_tokens": 200, "tools": [{"name": "weather", "input_schema": WEATHER}]}
GREEDY = {"extra_body": {"temperature": 0, "max_tokens": 20, "ignore_eos": True}}


def raw_events(client, route, kind, **body):
    """The clients skip events that they do not know, and convert values of the wrong type."""
    text = httpx.post(
        f"{client.base_url}{route}", json=body | {"stream": True}, headers={"x-api-key": client.api_key}
    ).text
    payloads = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: {")]
    return [pydantic.TypeAdapter(kind).validate_json(payload, strict=True) for payload in payloads]


@pytest.mark.parametrize("more", [{}, {"max_tokens": 3}, {"seed": 0, "logprobs": True}], ids=str)
def test_every_event_has_its_clients_type(client, say, more):
    say(*[FULL_REPLY] * 3)
    chat = {"messages": [QUESTION], "tools": tools("weather"), "stream_options": {"include_usage": True}}
    chunks = raw_events(client, "chat/completions", openai.types.chat.ChatCompletionChunk, **chat | more)
    responses = raw_events(
        client, "responses", openai.types.responses.ResponseStreamEvent, **RESPONSES | more, input="Rain?"
    )
    messages = raw_events(
        client, "messages", anthropic.types.RawMessageStreamEvent, **MESSAGES | more, messages=[QUESTION]
    )
    assert (chunks[-1].choices, responses[0].type, messages[-1].type) == ([], "response.created", "message_stop")


def test_responses_whole_and_streamed(client, say):
    say(FULL_REPLY, FULL_REPLY)
    with client.responses.stream(**RESPONSES, input="Rain?") as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type.endswith("arguments.delta")) == ARGUMENTS
    for response in (streamed, client.responses.create(**RESPONSES, input="Rain?")):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "One moment.")
        assert (call.name, call.arguments, response.status) == ("weather", ARGUMENTS, "completed")
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_messages_whole_and_streamed(messages_client, say):
    say(FULL_REPLY, FULL_REPLY)
    with messages_client.messages.stream(**MESSAGES, messages=[QUESTION]) as stream:
        streamed = stream.get_final_message()
    counted = messages_client.messages.count_tokens(model="m", tools=MESSAGES["tools"], messages=[QUESTION])
    for message in (streamed, messages_client.messages.create(**MESSAGES, messages=[QUESTION])):
        thought, text, call = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "One moment.", "tool_use")
        assert thought.signature
        assert (call.name, call.input) == ("weather", json.loads(ARGUMENTS))
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted.input_tokens


@pytest.mark.parametrize("arguments", ['{"city": Zürich}', "[1]", '"Zürich"'])
def test_arguments_that_are_no_object_arrive_as_one(messages_client, say, arguments):
    say(*[hermes_call("weather", arguments)] * 2)
    with messages_client.messages.stream(**MESSAGES, messages=[QUESTION]) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, messages_client.messages.create(**MESSAGES, messages=[QUESTION])):
        assert list(message.content[0].input) == ["INVALID_JSON"]


def test_an_eager_tools_arguments_come_as_they_are_written(messages_client, say):
    say(CALL)
    request = MESSAGES | {"tools": [MESSAGES["tools"][0] | {"eager_input_streaming": True}]}
    events = messages_client.messages.create(**request, messages=[QUESTION], stream=True)
    assert "".join(each.delta.partial_json for each in events if each.type == "content_block_delta") == ARGUMENTS


def test_messages_of_one_role_make_one_turn(messages_client):
    def size(*contents):
        turns = [{"role": "user", "content": content} for content in contents]
        return messages_client.messages.count_tokens(model="m", messages=turns).input_tokens

    assert size("A", "B") == size([{"type": "text", "text": text} for text in "AB"])


def test_instructions_and_a_developers_message_make_one(client):
    def size(**fields):
        return client.responses.create(model="m", max_output_tokens=1, **fields).usage.input_tokens

    sizes = [
        size(instructions="A", input=[{"role": role, "content": "B"}, QUESTION]) for role in ("developer", "system")
    ]
    assert sizes == [size(instructions="A\nB", input=[QUESTION])] * 2


def test_each_way_to_end(client, messages_client, say):
    say(*["One, two, three"] * 5)
    replies = [
        messages_client.messages.create(**MESSAGES | more, messages=[QUESTION])
        for more in ({}, {"stop_sequences": [", t"]}, {"max_tokens": 1})
    ]
    endings = [(reply.stop_reason, reply.stop_sequence) for reply in replies]
    assert endings == [("end_turn", None), ("stop_sequence", ", t"), ("max_tokens", None)]
    full = messages_client.messages.create(
        **MESSAGES | {"max_tokens": 2048}, messages=[QUESTION], extra_body={"ignore_eos": True}
    )
    assert full.stop_reason == "model_context_window_exceeded"
    *_, last = client.responses.create(model="m", input="Count", max_output_tokens=1, stream=True)
    assert [item.status for item in last.response.output] == ["incomplete"]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")


def test_a_failure_in_the_middle_of_a_stream(client, messages_client, say):
    say(CALL.replace("2", "20"), CALL.replace("2", "20"))
    *_, last = client.responses.create(**RESPONSES, input="Rain?", tool_choice="required", stream=True)
    assert (last.type, "No token is left" in last.response.error.message) == ("response.failed", True)
    with pytest.raises(anthropic.APIStatusError, match="No token is left"):
        list(messages_client.messages.create(**MESSAGES, messages=[QUESTION], tool_choice={"type": "any"}, stream=True))


def test_parse_with_pydantic_models(client, messages_client):
    response = client.responses.parse(model="m", input="Rain?", text_format=Forecast, reasoning={"effort": "none"})
    message = messages_client.messages.parse(
        model="m", max_tokens=500, messages=[QUESTION], output_format=Forecast, thinking={"type": "disabled"}
    )
    assert type(response.output_parsed) is type(message.parsed_output) is Forecast


def test_one_conversation_with_a_tool_gets_one_answer(client, messages_client, say):
    """Each client sends back the reply as it got it. Then the model speaks for itself."""
    say(*[FULL_REPLY] * 3)
    chat, turns = client.chat.completions, [{"role": "system", "content": "Be brief."}, QUESTION]
    first = chat.create(model="m", messages=turns, tools=tools("weather")).choices[0].message
    items = client.responses.create(**RESPONSES, instructions="Be brief.", input=[QUESTION]).output
    blocks = messages_client.messages.create(**MESSAGES, system="Be brief.", messages=[QUESTION]).content

    turns += [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Dry."}]
    expected = chat.create(model="m", messages=turns, tools=tools("weather"), **GREEDY)
    result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": "Dry."}
    response = client.responses.create(
        **RESPONSES, instructions="Be brief.", input=[QUESTION, *items, result], **GREEDY
    )
    result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "Dry."}
    turns = [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    message = messages_client.messages.create(**MESSAGES, system="Be brief.", messages=turns, **GREEDY)

    assert response.output_text == message.content[0].text == expected.choices[0].message.content
    sizes = {response.usage.input_tokens, message.usage.input_tokens + message.usage.cache_read_input_tokens}
    assert sizes == {expected.usage.prompt_tokens}


def test_one_image_gets_one_answer(tiny_qwen_vl):
    url, text = data_url(saved(noise(90, 60))), {"type": "text", "text": "What?"}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}

    def asking(*parts):
        return [{"role": "user", "content": parts}]

    with (
        launch(tiny_qwen_vl) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
        anthropic.Anthropic(base_url=server.url, api_key="-") as other,
    ):
        turns = asking({"type": "image_url", "image_url": {"url": url}}, text)
        expected = client.chat.completions.create(model="", messages=turns, **GREEDY)
        turns = asking({"type": "input_image", "image_url": url}, text | {"type": "input_text"})
        response = client.responses.create(model="", input=turns, **GREEDY)
        turns = asking({"type": "image", "source": source}, text)
        message = other.messages.create(model="", messages=turns, max_tokens=20, **GREEDY)
        assert other.messages.count_tokens(model="", messages=turns).input_tokens == expected.usage.prompt_tokens
    assert response.output_text == message.content[0].text == expected.choices[0].message.content


@pytest.mark.parametrize("model_class", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_an_agent_librarys_loop_finds_each_turn_in_the_prefix_cache(client, say, model_class):
    agents.set_tracing_disabled(True)  # or it sends traces to its maker
    asked = []

    @agents.function_tool
    def weather(city: str, days: int) -> str:
        asked.append((city, days))
        return "Dry."

    async def main():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as connected:
            agent = agents.Agent("forecaster", tools=[weather], model=model_class("m", connected), output_type=Forecast)
            return await agents.Runner.run(agent, f"Rain, {model_class.__name__}?")

    say(CALL, CALL.replace("2", "3"), '{"city": "007", "rain": false}')
    result = asyncio.run(main())
    assert (asked, result.final_output) == ([("Zürich", 2), ("Zürich", 3)], Forecast(city="007", rain=False))
    usages = [response.usage for response in result.raw_responses]
    for before, after in itertools.pairwise(usages):
        assert after.input_tokens_details.cached_tokens >= before.total_tokens - 17  # a block, and the end token


@pytest.mark.parametrize("fields", [{"prompt": {"id": "p"}}, {"conversation": "c"}], ids=str)
def test_stored_prompts_and_conversations_are_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError, match="stored state") as caught:
        client.responses.create(model="m", input="A", **fields)
    assert [caught.value.param] == list(fields)


def test_errors_in_anthropics_form(messages_client):
    for key, fields, error, kind in [
        ("wrong", {}, anthropic.AuthenticationError, "authentication_error"),
        (None, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        (None, {"max_tokens": 0}, anthropic.BadRequestError, "invalid_request_error"),
        (
            None,
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            anthropic.BadRequestError,
            "invalid_request_error",
        ),
    ]:
        with pytest.raises(error) as caught:
            messages_client.with_options(api_key=key).messages.create(**MESSAGES | fields, messages=[QUESTION])
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_budget_holds_where_the_prompt_opens_the_reasoning(messages_client, say):
    """As Qwen3.5's template does. Its line break counts, and the closing token takes the place of the last digit."""
    say("123\n\nDry.")
    more = {
        "thinking": {"type": "enabled", "budget_tokens": 3},
        "extra_body": {"chat_template_kwargs": {"opens_thinking": True}},
    }
    thought, text = messages_client.messages.create(**MESSAGES, messages=[QUESTION], **more).content
    assert (thought.thinking, text.text) == ("12", "Dry.")


LARK = {"syntax": "lark", "definition": "start: /(?s:.+)/"}
PATCH_TOOL = {"type": "custom", "name": "patch", "format": {"type": "grammar", **LARK}}
SKY = {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [*RESPONSES["tools"], PATCH_TOOL]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object", "properties": {}}}


def test_each_kind_of_tool_gets_its_kind_of_call_and_takes_it_back(client, say):
    calls = ("sky__weather", ARGUMENTS), ("sky__patch", '{"input": "a\\n\\"b\\""}'), ("tool_search", '{"query": "x"}')
    say(*["\n".join(itertools.starmap(hermes_call, calls))] * 2)
    request = {"model": "m", "tools": [SKY, SEARCH, {"type": "web_search"}]}
    events = raw_events(client, "responses", openai.types.responses.ResponseStreamEvent, **request, input="Rain?")
    assert [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"] == ['a\n"b"']
    assert "".join(each.delta for each in events if each.type.endswith("arguments.delta")) == ARGUMENTS
    for response in (events[-1].response, client.responses.create(**request, input="Rain?")):
        function, custom, search = response.output
        assert (function.namespace, function.name, function.arguments) == ("sky", "weather", ARGUMENTS)
        assert (custom.type, custom.namespace, custom.name, custom.input) == (
            "custom_tool_call",
            "sky",
            "patch",
            'a\n"b"',
        )
        assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "x"})
    again = client.responses.create(**request, input=[QUESTION, *response.output], max_output_tokens=1)
    assert again.usage.input_tokens_details.cached_tokens >= response.usage.total_tokens - 17


def test_a_response_opens_empty_even_if_the_whole_reply_comes_at_once(client, say):
    say("Dry.")
    with client.responses.stream(model="m", input="Rain?", extra_body={"stream_interval": 100}) as stream:
        assert [event.response.output for event in list(stream)[:2]] == [[], []]
        assert stream.get_final_response().output_text == "Dry."


def test_a_custom_tool_on_chat_completions(client, say):
    say(*[hermes_call("patch", '{"input": "a\\n\\"b\\""}') + "\n" + CALL] * 2)
    custom = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": LARK}}}
    request = {"model": "m", "tools": [custom, *tools("weather")]}
    response = client.chat.completions.create(**request, messages=[QUESTION])
    patch, weather = (message := response.choices[0].message).tool_calls
    assert (patch.type, patch.custom.name, patch.custom.input) == ("custom", "patch", 'a\n"b"')
    assert weather.function.arguments == ARGUMENTS
    # The package has no type for a streamed custom call, so this client does not validate.
    with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as usual:
        chunks = list(usual.chat.completions.create(**request, messages=[QUESTION], stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (deltas[0].type, deltas[0].custom["name"]) == ("custom", "patch")
    assert "".join(each.custom["input"] for each in deltas if each.index == 0) == 'a\n"b"'
    assert "".join(each.function.arguments for each in deltas if each.index == 1) == ARGUMENTS
    again = client.chat.completions.create(**request, messages=[QUESTION, message], max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens >= response.usage.total_tokens - 17


def test_a_custom_tools_regular_expression_is_enforced(client):
    """The model has no script here, so it writes whatever the grammar allows."""
    grammar, off = {"syntax": "regex", "definition": "[ab]{3}|c"}, {"chat_template_kwargs": {"enable_thinking": False}}
    named = {"type": "custom", "name": "pick"}
    listed = [named | {"format": {"type": "grammar", **grammar}}]
    [item] = client.responses.create(model="m", input="A", tools=listed, tool_choice=named, extra_body=off).output
    named = {"type": "custom", "custom": {"name": "pick"}}
    listed = [named | {"custom": {"name": "pick", "format": {"type": "grammar", "grammar": grammar}}}]
    request = {"model": "m", "messages": [QUESTION], "tools": listed, "tool_choice": named, "extra_body": off}
    [call] = client.chat.completions.create(**request).choices[0].message.tool_calls
    assert re.fullmatch(grammar["definition"], item.input)
    assert re.fullmatch(grammar["definition"], call.custom.input)


def test_a_loaded_tool_can_be_forced(client, messages_client, say):
    say(CALL, CALL)
    found = {"type": "tool_search_output", "call_id": "c", "tools": RESPONSES["tools"]}
    choice = {"type": "function", "name": "weather"}
    [call] = client.responses.create(model="m", tools=[SEARCH], input=[QUESTION, found], tool_choice=choice).output
    listed = [{"name": "find", "input_schema": {"type": "object"}}, MESSAGES["tools"][0] | {"defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    request = MESSAGES | {"tools": listed, "tool_choice": choice | {"type": "tool"}}
    [block] = messages_client.messages.create(**request, messages=[{"role": "user", "content": [found]}]).content
    assert (call.arguments, block.input) == (ARGUMENTS, json.loads(ARGUMENTS))
