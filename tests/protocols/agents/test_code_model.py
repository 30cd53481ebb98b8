"""A code model through the official client: fill-in-the-middle, and calls under published templates."""

import json

import openai
import pytest

from tests.protocols.agents.test_chat import ASK, calls_of, whole_and_streamed
from tests.support.agents import tools
from tests.support.calls import template, written

FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
CALLS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
CALLS += ("<|tool_call_start|>", "<|tool_call_end|>")

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("stage", [(FIM + CALLS,)], indirect=True, ids=["coder"])]


def test_suffix(client, say):
    say(*["a + b<|file_sep|>more"] * 2)
    request = {"model": "m", "prompt": "return ", "suffix": "\n# <|fim_middle|>"}
    [choice] = client.completions.create(**request, extra_body={"return_token_ids": True}).choices
    assert (choice.text, choice.finish_reason) == ("a + b", "stop")
    shown = client.post("../detokenize", cast_to=object, body={"tokens": choice.prompt_token_ids})["prompt"]
    assert shown == "<s><|fim_prefix|>return <|fim_suffix|>\n# <|fim_middle|><|fim_middle|>"
    assert choice.prompt_token_ids.count(choice.prompt_token_ids[-1]) == 1
    with client.completions.with_streaming_response.create(**request, stream=True) as response:
        chunks = [json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a + b"


@pytest.mark.parametrize("field", ["echo", "truncate_prompt_tokens"])
def test_what_suffix_cannot_go_with(client, field):
    with pytest.raises(openai.BadRequestError, match=f"suffix cannot be used with {field}"):
        client.completions.create(model="m", prompt="a", suffix="b", extra_body={field: 1})


@pytest.mark.parametrize(("name", "thought"), [("GLM-4.7-Flash", "Hm."), ("LFM2.5-8B-A1B", "<think>Hm.")])
def test_free_and_forced_calls(client, say, name, thought):
    request = {"tools": tools("weather"), "extra_body": {"chat_template": template(name)}}
    call = written(name, [("weather", {"city": "007", "days": 2})])
    say(*[thought + call] * 2)
    for choice in whole_and_streamed(client, **request):
        assert (choice.message.reasoning, choice.finish_reason) == ("Hm.", "tool_calls")
        assert calls_of(choice) == [("weather", '{"city": "007", "days": 2}')]
    say(*(f"{thought}</think>\n\n{each}" for each in (call, call.replace("2", "20"))))
    [choice] = client.chat.completions.create(**ASK | request, tool_choice="required").choices
    assert calls_of(choice) == [("weather", '{"city": "007", "days": 2}')]
    with pytest.raises(openai.BadRequestError, match="No token is left"):
        client.chat.completions.create(**ASK | request, tool_choice="required")
