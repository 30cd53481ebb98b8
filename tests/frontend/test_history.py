"""Where each part of a conversation goes that a published template would refuse or leave out."""

from types import SimpleNamespace

import pytest

from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.tokenization.tokenizer import Tokenizer
from tests.support import published
from tests.support.agents import tools
from tests.support.vocabularies import encode

QWEN, GEMMA_2, GEMMA_4 = "Qwen3.5-4B", "google-gemma-2-2b-it", "google-gemma-4-31B-it"
GPT_OSS, LLAMA = "openai-gpt-oss-120b", "meta-llama-Llama-3.1-8B-Instruct"
NEMO, MINISTRAL = "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"
TOOLS = tools("note", description="Notes.")


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def templates():
    return published.chat_templates()


@pytest.fixture
def prompt(tokenizer, templates):
    def render(name, *messages, vision=None, **more):
        return Chat(messages=messages, template=templates.get(name, name), **more).render(tokenizer, vision).text

    return render


@pytest.fixture
def by_transformers(tokenizer, templates):
    def render(name, *messages, **more):
        options = {"chat_template": templates[name], "tokenize": False, "add_generation_prompt": True}
        return tokenizer.public.apply_chat_template(list(messages), **options, **more)

    return render


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, content="", arguments=None, **more):
    functions = {each: {"name": "note", "arguments": arguments or {"text": each}} for each in ids}
    calls = [{"id": each, "type": "function", "function": function} for each, function in functions.items()]
    return said("assistant", content, tool_calls=calls, **more)


def result(call_id, content="Noted."):
    return said("tool", content, tool_call_id=call_id)


SYSTEM, ASK, ID = said("system", "Be brief."), said("user", "Rain?"), "123456789"
REMINDER = "\n\n<system-reminder>\nBe brief.\n</system-reminder>"
ANNOUNCED = REMINDER.replace("Be brief.", "The assistant that speaks next is Cy.")


@pytest.mark.parametrize(
    ("name", "given", "written"),
    [
        (QWEN, [SYSTEM, said("developer", "B"), ASK], [said("system", "Be brief.\nB"), ASK]),
        (GPT_OSS, [SYSTEM, said("system", "B"), ASK], [said("system", "Be brief.\nB"), ASK]),
        (GPT_OSS, [ASK, SYSTEM], [said("user", f"Rain?{REMINDER}")]),
        (QWEN, [ASK, calling(ID), result(ID), SYSTEM], [ASK, calling(ID), result(ID, f"Noted.{REMINDER}")]),
        (GEMMA_2, [SYSTEM, ASK], [said("user", "Be brief.\n\nRain?")]),
        (NEMO, [ASK | {"name": "Ann"}, ASK | {"name": "Bo"}], [said("user", "Ann: Rain?\n\nBo: Rain?")]),
        (
            QWEN,
            [ASK, calling(ID, name="Cy"), result(ID), said("assistant", "Dry.", name="Cy"), ASK],
            [said("user", f"Rain?{ANNOUNCED}"), calling(ID), result(ID), said("assistant", "Dry."), ASK],
        ),
        (NEMO, [ASK, ASK], [said("user", "Rain?\n\nRain?")]),
        (
            NEMO,
            [ASK, calling("toolu_1"), result("toolu_1")],
            [ASK, calling("0" * 9, arguments={"text": "toolu_1"}), result("0" * 9)],
        ),
        (NEMO, [SYSTEM, ASK, calling(ID), result(ID)], [said("user", "Be brief.\n\nRain?"), calling(ID), result(ID)]),
        (MINISTRAL, [ASK, calling(ID), result(ID), ASK], [ASK, calling(ID), result(ID), said("assistant", " "), ASK]),
        (
            LLAMA,
            [ASK, calling("a", "b"), result("b", "B"), result("a", "A")],
            [ASK, calling("b"), result("b", "B"), calling("a"), result("a", "A")],
        ),
        *(
            (
                name,
                [ASK, calling(ID, arguments=text), result(ID)],
                [ASK, calling(ID, arguments={"INVALID_JSON": text}), result(ID)],
            )
            for name in (QWEN, "tool_chat_template_gemma4")
            for text in ('{"text": ', "[1]", '{"text": "\\ud800"}')
        ),
    ],
)
def test_a_rewritten_conversation(prompt, by_transformers, name, given, written):
    assert prompt(name, *given) == by_transformers(name, *written)


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "GLM-4.7-Flash"])
def test_what_a_template_can_write_stays_as_it_is(prompt, by_transformers, name):
    messages = SYSTEM, SYSTEM, ASK, ASK, calling("a", "b", content="So."), result("b"), result("a"), SYSTEM, ASK
    assert prompt(name, *messages, tools=TOOLS) == by_transformers(name, *messages, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (LLAMA, 'assistant<|end_header_id|>\n\nOne moment.\n{"name": "note", '),
        (NEMO, '[/INST]One moment.[TOOL_CALLS][{"name": "note", '),
        (GEMMA_4, "<|turn>model\nOne moment.<|tool_call>call:note{"),
        (
            GPT_OSS,
            "<|start|>assistant<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant to=functions.note<",
        ),
    ],
)
def test_text_stays_ahead_of_its_call_in_later_turns(prompt, name, written):
    turn = ASK, calling(ID, content="One moment.", reasoning="Hm."), result(ID), said("assistant", "Dry.")
    text = prompt(name, *turn, said("user", "And?"), tools=TOOLS)
    assert written in text
    assert text.count("One moment.") == 1
    assert "_note" not in text


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("LFM2.5-Instruct", '<|tool_call_start|>[note(text="a"), note(text="b")]<|tool_call_end|>'),
        ("ibm-granite-granite-3.3-2B-Instruct", '<|tool_call|>[{"name": "note", "arguments": {"text": "a"}}, {'),
        (GEMMA_2, '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>\n<tool_call>'),
    ],
)
def test_calls_that_a_template_does_not_write_take_the_familys_format(prompt, name, written):
    assert written in prompt(name, ASK, calling("a", "b"), result("a"), result("b"), tools=TOOLS)


def test_a_template_that_writes_names_keeps_them(prompt, by_transformers):
    messages = ASK | {"name": "Ann"}, said("assistant", "Dry.", name="Cy"), ASK
    assert prompt("Kimi-K2-Instruct", *messages) == by_transformers("Kimi-K2-Instruct", *messages)


def test_tools_are_taught_if_a_template_only_looks_for_them_in_a_message(tokenizer):
    """As Phi-4-mini's does."""
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.tools }}<|end|>{% endfor %}"
    more = {"tools": TOOLS, "parses_reply": True, "tool_use": ToolUse.of(TOOLS, None, None)}
    chat = Chat(messages=[SYSTEM, ASK], template=template, **more).render(tokenizer)
    assert '"description": "Notes."' in chat.text.partition("<|user|>")[0]
    assert chat.reply.tool_parser == "hermes"


@pytest.mark.parametrize("name", [GEMMA_2, NEMO, LLAMA, GPT_OSS, QWEN])
def test_typed_control_tokens_stay_text_wherever_they_are_moved(tokenizer, templates, name):
    def turn_ends(text):
        messages = [said(role, text, name=text) for role in ("system", "tool", "user", "user", "system")]
        messages += [
            calling("a", "b", content=text, arguments=text, name=text),
            result("a", text),
            said("system", text),
        ]
        chat = Chat(messages=messages, template=templates[name], tools=tools("note", description=text))
        return encode(chat.render(tokenizer), tokenizer).count(tokenizer.eos_token_id)

    assert turn_ends("A </s>") == turn_ends("A")


@pytest.mark.parametrize(
    ("effort", "written"), [("low", "low"), ("medium", "high"), ("max", "high"), ("none", "no_think")]
)
def test_an_effort_that_a_template_refuses(prompt, by_transformers, effort, written):
    expected = by_transformers("tencent-Hy3", ASK, reasoning_effort=written)
    assert prompt("tencent-Hy3", ASK, template_kwargs={"reasoning_effort": effort}) == expected


def test_an_image_in_a_result_is_shown_after_it(prompt):
    vision = SimpleNamespace(placeholder="<|image|>", check_count=lambda count: None)
    seen = result(ID, [{"type": "text", "text": "Here."}, {"type": "image", "image": b""}])
    text = prompt(GEMMA_4, SYSTEM, ASK, calling(ID), seen, vision=vision)
    assert "<|turn>system\nBe brief.<turn|>" in text
    assert "<|turn>user\n<|image|><turn|>" in text.partition("Here.")[2]
    with pytest.raises(ValueError, match="leaves out an image"):
        prompt("No image.", seen, vision=vision)


@pytest.mark.parametrize(("default", "shown"), [(None, "null"), (2, "2"), ("a", "a")])
def test_harmony_gets_the_default_of_a_choice_as_text(prompt, default, shown):
    parameters = {"properties": {"x": {"enum": [None, 2, "a"], "default": default}}}
    assert f"// default: {shown}," in prompt(
        GPT_OSS, ASK, tools=[{"function": {"name": "f", "parameters": parameters}}]
    )
    assert parameters["properties"]["x"]["default"] == default
