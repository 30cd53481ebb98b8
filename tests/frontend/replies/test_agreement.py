"""The calls that a prompt shows are in the format that its reply is parsed for, on every published template."""

import os

import pytest
from msgspec.structs import replace

from outlast import InvalidInputError
from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.reply import Reply
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.thinking import Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer
from tests.support.agents import hermes_call, tools
from tests.support.calls import TURN_ENDS, read
from tests.support.marks import conversational_templates

pytestmark = pytest.mark.slow

TOOLS, QUESTION, CALL = tools("note", description="Notes."), {"role": "user", "content": "Go."}, ("note", {"text": "a"})
# Like Phi-4-mini's, which is in no package: it looks for the tools in a message, and writes no call.
PHI = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    "</s>{% endfor %}<|assistant|>"
)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def rendered(tokenizer, template, *turns, **more):
    use = ToolUse.of(TOOLS, None, None)
    chat = Chat(messages=[QUESTION, *turns], template=template, tools=TOOLS, parses_reply=True, tool_use=use, **more)
    return chat.render(tokenizer)


def shown_call(tokenizer, template):
    """What the prompt has for an earlier call, which is where it differs from a turn of text."""
    call = {"id": "a" * 9, "type": "function", "function": {"name": CALL[0], "arguments": CALL[1]}}
    result = {"role": "tool", "tool_call_id": "a" * 9, "content": "Noted."}
    text = rendered(tokenizer, template, {"role": "assistant", "tool_calls": [call]}, result).text
    plain = rendered(tokenizer, template, {"role": "assistant", "content": "~"}, result).text
    start = len(os.path.commonprefix([text, plain]))  # noqa: RUF071 - of texts, not of paths
    text = text[start - text[:start].endswith("<") :]  # both may go on with a tag
    text = text[: text.index("Noted.")]
    return text[: min(text.find(end, text.index("note")) % (len(text) + 1) for end in TURN_ENDS)]


def test_an_earlier_call_reads_back_with_the_parser_that_a_grammar_would_follow(tokenizer):
    found = {}
    for name, template in (conversational_templates(tokenizer) | {"phi": PHI}).items():
        try:
            expected = rendered(tokenizer, template).reply
        except InvalidInputError as error:
            assert "--tool-call-parser" in str(error)  # noqa: PT017 - other templates are not refused
            continue
        text = shown_call(tokenizer, template)
        blocks = read(replace(expected, thinking=Thinking.OFF, second_parser=None), text)
        found[name] = None if [each for each in blocks if each[0] == "note"] == [CALL] else text
    assert len(found) > 80
    # vLLM's example asks for functools[...], and itself writes earlier calls without it, as Python's dicts.
    assert {name for name, text in found.items() if text is not None} == {"tool_chat_template_phi4_mini"}, found


@pytest.mark.parametrize("parser", [None, "phi4_mini_json"])
def test_a_model_that_is_taught_hermes_calls_may_also_make_its_own(tokenizer, parser):
    chat = rendered(tokenizer, PHI, tool_parser=parser)
    assert "To call one, write:\n<tool_call>" in chat.text
    own = '<|tool_call|>[{"name": "note", "arguments": {"text": "a"}}]<|/tool_call|>'
    assert [read(chat.reply, text) for text in (hermes_call("note", '{"text": "a"}'), own)] == [[CALL]] * 2


def test_a_format_that_the_prompt_does_not_show_is_text(tokenizer):
    expected = rendered(tokenizer, conversational_templates(tokenizer)["LFM2.5-Instruct"]).reply
    assert not Reply.whole(expected, hermes_call("note", '{"text": "a"}')).calls
