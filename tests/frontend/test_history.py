"""Conversations that the templates of Qwen3.5, Gemma 4 and gpt-oss would refuse or garble as they come."""

from types import SimpleNamespace

import pytest

from outlast.frontend.chat.template import Chat
from outlast.frontend.tokenization.tokenizer import Tokenizer

VISION = SimpleNamespace(placeholder="<image>", check_count=lambda count: None)
SHOW = (
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning }}:{{ m.content }}:"
    "{% for call in m.tool_calls %}{{ call.function.arguments }}{% endfor %};{% endfor %}{# tools "
)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture
def rendered(tokenizer):
    def render(hints, *messages, vision=None):
        return Chat(messages=messages, template=f"{SHOW}{hints} #}}").render(tokenizer, vision).text

    return render


def calling(*arguments, **more):
    calls = [{"id": each, "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"role": "assistant", "tool_calls": calls, **more}


def test_a_developers_message_joins_the_systems(rendered):
    assert rendered("", {"role": "system", "content": "a"}, {"role": "developer", "content": "b"}) == "system::a\nb:;"


def test_broken_arguments_become_an_object_for_a_template_that_lists_them(rendered):
    assert rendered("arguments|items", calling("{")) == "assistant:::{'INVALID_JSON': '{'};"


@pytest.mark.parametrize("hints", ["<|tool_call>", "<|channel|>"])
def test_text_before_a_call_joins_the_reasoning(rendered, hints):
    assert rendered(hints, calling("1", reasoning="Hm.", content="So")) == "assistant:Hm.\nSo::1;"


def test_harmony_gets_each_call_before_its_result(rendered):
    results = ({"role": "tool", "tool_call_id": each, "content": f"for {each}"} for each in "21")
    assert (
        rendered("<|channel|>", calling("1", "2"), *results) == "assistant:::2;tool::for 2:;assistant:::1;tool::for 1:;"
    )


def test_a_vision_template_that_takes_strings_gets_them_and_may_drop_no_image(rendered):
    assert rendered("image is string", {"role": "system", "content": "a"}, vision=VISION) == "system::a:;"
    with pytest.raises(ValueError, match="leaves out an image"):
        rendered("image", {"role": "tool", "content": [{"type": "image", "image": b""}]}, vision=VISION)


@pytest.mark.parametrize(("default", "shown"), [(None, "null"), (2, "2"), ("a", "a")])
def test_harmony_gets_the_default_of_a_choice_as_text(tokenizer, default, shown):
    parameters = {"properties": {"x": {"enum": [None, 2, "a"], "default": default}}}
    template = "{% set f = tools[0].function %}{{ f.description + f.parameters.properties.x.default }}{#<|channel|>#}"
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert Chat(messages=[{"role": "user"}], tools=tools, template=template).render(tokenizer).text == shown
    assert parameters["properties"]["x"]["default"] == default
