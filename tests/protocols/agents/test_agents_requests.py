"""What the prompt shows of the tools and blocks that Codex and Claude Code send."""

import functools

import pytest

from outlast import InvalidInputError
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.protocols.custom_tools import custom_input
from tests.support import published
from tests.support.marks import mark, marks_in, rendered

QUESTION = {"role": "user", "content": "Rain?"}
OBJECT = {"type": "object", "properties": {}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": OBJECT}
FIND = {"name": "find", "input_schema": OBJECT}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(scope="module")
def prompt(tiny):
    tokenizer, template = Tokenizer(tiny), published.chat_templates()["Qwen3.5-4B"]

    def of(route, **body):
        question = {"input" if route == "responses" else "messages": [QUESTION]}
        return rendered(route, question | body, tokenizer, template).text

    return of


def test_the_billing_header_stays_out(prompt):
    header, expected = "x-anthropic-billing-header: cc_version=2.1.358.79a;", prompt("messages", system="Be brief.")
    assert prompt("messages", system=[{"type": "text", "text": text} for text in (header, "Be brief.")]) == expected
    assert prompt("messages", system=f"{header}\nBe brief.") == expected
    assert prompt("messages", system=header) == prompt("messages")
    assert header in prompt("messages", messages=[{"role": "user", "content": header}])


def test_every_part_of_a_tool_is_shown(prompt):
    custom = {"type": "custom", "name": mark(), "description": mark()}
    custom["format"] = {"type": "grammar", "syntax": "lark", "definition": mark()}
    function = {"type": "function", "name": mark(), "description": mark(), "parameters": OBJECT}
    tools = [{"type": "namespace", "name": mark(), "description": mark(), "tools": [function, custom]}]
    assert marks_in(prompt("responses", tools=tools)) == marks_in(tools)
    late = [{"type": "additional_tools", "role": "developer", "tools": tools}, QUESTION]
    assert prompt("responses", input=late) == prompt("responses", tools=tools)
    tool = FIND | {"description": mark(), "input_examples": [{"key": mark()}]}
    assert marks_in(prompt("messages", tools=[tool])) == marks_in(tool)


def test_a_hosted_tool_is_left_out(prompt):
    hosted = [
        {"type": "web_search"},
        {"type": "mcp", "server_label": "a"},
        {"type": "tool_search", "execution": "server"},
    ]
    assert prompt("responses", tools=hosted) == prompt("responses")
    assert prompt("messages", tools=[WEB_SEARCH, FIND]) == prompt("messages", tools=[FIND])


@pytest.mark.parametrize(
    ("route", "tool", "choice"),
    [
        ("responses", {"type": "web_search"}, "required"),
        ("responses", {"type": "web_search"}, {"type": "web_search_preview"}),
        ("responses", SEARCH, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}),
        ("messages", WEB_SEARCH, {"type": "any"}),
        ("messages", WEB_SEARCH, {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_cannot_be_forced(prompt, route, tool, choice):
    with pytest.raises(InvalidInputError, match=r"tool_choice is not supported: .* run on the server"):
        prompt(route, tools=[tool], tool_choice=choice)


def test_a_reference_defines_a_deferred_tool_once_and_in_its_place(prompt):
    deferred = {"name": "later", "description": (word := mark()), "input_schema": OBJECT, "defer_loading": True}
    ask = functools.partial(prompt, "messages", tools=[FIND, deferred])
    result = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "later"}] * 3}
    turns = [QUESTION, {"role": "assistant", "content": [{"type": "tool_use", "name": "find"}]}]
    loaded = ask(messages=[*turns, {"role": "user", "content": [result]}])
    assert ask() == prompt("messages", tools=[FIND])
    assert loaded.startswith(ask())
    assert loaded.count(word) == 1
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": deferred}}
    assert word in prompt("messages", tools=[FIND], messages=[QUESTION, {"role": "system", "content": [added]}])


def test_a_deferred_tool_is_listed_if_nothing_could_load_it_or_it_is_forced(prompt):
    tool = {"name": mark(), "defer_loading": True}
    theirs, function = tool | {"input_schema": OBJECT}, tool | {"type": "function"}
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert tool["name"] in prompt("messages", tools=[hosted, FIND, theirs])
    assert tool["name"] in prompt("messages", tools=[FIND, theirs], tool_choice={"type": "tool", "name": tool["name"]})
    assert tool["name"] in prompt("responses", tools=[function])
    assert tool["name"] not in prompt("responses", tools=[SEARCH, function])


def test_a_system_message_can_ask_to_be_cleared(prompt):
    turns = [QUESTION, {"role": "system", "content": (word := mark()), "clear_at": "next_user_message"}]
    assert word in prompt("messages", messages=turns)
    assert word not in prompt("messages", messages=[*turns, {"role": "assistant", "content": "No."}, QUESTION])


def test_another_agents_message_is_a_users(prompt):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert prompt("responses", input=[item]) == prompt(
        "responses", input="Message from /root to /root/a:\nTask:\nCount."
    )


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "a", "b": 1}', "a"),
        ('{"patch": "a"}', "a"),
        ('{"input": "cut sho', "cut sho"),
        ("*** Begin", "*** Begin"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
    ],
)
def test_a_custom_tools_input_is_read_as_it_was_meant(arguments, text):
    assert custom_input(arguments) == text
