"""Every type of message that the official clients define, through every published chat template."""

import contextlib
import functools
import random
import re
from types import SimpleNamespace
from typing import Any, Literal

import pydantic
import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from outlast import InvalidInputError
from outlast.frontend.tokenization.tokenizer import Tokenizer
from tests.support.marks import conversational_templates, mark, marks_in, rendered, samples

pytestmark = pytest.mark.slow

TYPES = {
    "chat": ChatCompletionMessageParam,
    "responses": ResponseInputItemParam | BetaResponseInputItemParam,
    "messages": MessageParam | BetaMessageParam,
}
# Strings that are no part of what was said. Any other one is marked, so a new field in a client fails the test.
LABELS = re.compile(
    r"""
      (\.|_)id$ | \.(signature|fingerprint|toolset_name|server_name)$ | \.caller\. | \.agent\. | Fallback
    | FunctionMessageParam\.name$ | CallOutput\.name(space)?$  # which repeat the call's
    | \.(citations|annotations|logprobs)\.  # about a text that is shown
    | \.encrypted_\w+$ | RedactedThinking
    | \.tools\. | \.definition\.  # tools have tests of their own
    | Reasoning\w*\.summary\.  # of the content beside it
    """,
    re.VERBOSE,
)
# What Outlast cannot show to a model, and refuses by name.
UNREADABLE = re.compile(
    r"audio|video|application/pdf|'type': '(file', 'file_id|url', 'url': '\w+'}, 'type': 'document)"
    r"|'file_id': 'label', 'type': 'file'|container_upload|item_reference"
    r"|compaction|configuration_update|mcp_tool\w*_ref"
)
PLACEHOLDERS = {
    "Qwen3.5-4B": "<|image_pad|>",
    "google-gemma-4-31B-it": "<|image|>",
    "tool_chat_template_gemma4": "<|image|>",
    "Mistral-Small-3.2-24B-Instruct-2506": "[IMG]",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[IMG]",
    "google-gemma-2-2b-it": "<picture>",
}
PLAIN = "Qwen-Qwen3-0.6B"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def templates(tokenizer):
    found = conversational_templates(tokenizer)
    assert len(found) > 100
    return found


def seeing(placeholder="<picture>"):
    return SimpleNamespace(placeholder=placeholder, placeholder_text=placeholder, check_count=lambda count: None)


def body_of(route, items, **more):
    return {"input" if route == "responses" else "messages": [user(), *items, user()], **more}


def user(role="user"):
    return {"role": role, "content": mark()}


def without_file_ids(value):
    """A sample has every field, and a part has either its data or a stored file's id."""
    if isinstance(value, dict):
        has_data = {"file_data", "image_url"} & value.keys()
        spare = ("file_id", "file_url") if has_data else ("audio",) if "refusal" in value else ()
        return {key: without_file_ids(each) for key, each in value.items() if key not in spare}
    return list(map(without_file_ids, value)) if isinstance(value, list) else value


def places_in(value, path=()):
    """The types and keys that lead to each object and each mark."""
    if isinstance(value, dict):
        path = (*path, value.get("role"), value.get("type"))
        inside = (place for key, each in value.items() if marks_in(each) for place in places_in(each, (*path, key)))
        return {path, *inside}
    return {place for each in value for place in places_in(each, path)} if isinstance(value, list) else {path}


def is_reasoning(item):
    return item.get("type") == "reasoning" or "'type': 'thinking'" in str(item)


@pytest.fixture(scope="module", params=TYPES)
def accepted(request, tokenizer, templates):
    """A route, and the samples that it takes: those without images, and those with."""
    route, plain, with_images, wrong = request.param, [], [], []
    seen = set()
    for item in map(without_file_ids, samples(TYPES[route], lambda path: not LABELS.search(".".join(path)))):
        item.pop("clear_at", None)
        try:
            chat = rendered(route, body_of(route, [item]), tokenizer, templates[PLAIN], seeing())
        except InvalidInputError as error:
            wrong += [] if UNREADABLE.search(str(item)) or error.parameter == "tools" else [(str(error), item)]
        else:
            if not seen >= (places := places_in(item)):  # many differ only in their labels
                (with_images if chat.images else plain).append(item)
            seen |= places
    assert wrong == []
    assert len(plain) > 8
    return route, plain, with_images


def tool_for(route):
    schema = {"type": "object", "properties": {(key := mark()): {"type": "string", "description": mark()}}}
    function = {"name": mark(), "description": mark(), "parameters": schema | {"required": [key]}}
    if route == "messages":
        return {"input_schema": function.pop("parameters")} | function
    return {"type": "function"} | (function if route == "responses" else {"function": function})


@pytest.mark.parametrize("tool_count", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_every_mark_reaches_the_prompt(accepted, tokenizer, templates, tool_count):
    route, items, _ = accepted
    tools = [tool_for(route) for _ in range(tool_count)]
    body = body_of(route, items, tools=tools)
    expected = marks_in(body) - marks_in(list(filter(is_reasoning, items)))
    names = [name for name in templates if tools or takes_no_tools(tokenizer, templates[name])]
    assert (
        failures(names, lambda name: expected - marks_in(rendered(route, body, tokenizer, templates[name]).text)) == {}
    )


def takes_no_tools(tokenizer, template):
    """A few models have a second template for requests with tools, which is good for no others."""
    try:
        return tokenizer.render_chat([user()], template)
    except InvalidInputError:
        return False


def failures(names, check):
    def failure(name):
        try:
            return check(name)
        except InvalidInputError as error:
            return str(error)

    return {name: found for name in names if (found := failure(name))}


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_every_image_reaches_the_prompt(accepted, tokenizer, templates, name):
    route, _, items = accepted
    body = body_of(route, items, tools=[tool_for(route)])
    chat = rendered(route, body, tokenizer, templates[name], seeing(PLACEHOLDERS[name]))
    assert marks_in([chat.text, chat.images]) == marks_in(body)
    assert chat.text.count(PLACEHOLDERS[name]) == len(chat.images) >= len(items) > 0


def random_conversation(rng):
    """Any order of roles, with calls that lack results, results that lack calls, and ids of other servers."""

    def named():
        return {"name": mark()} if rng.random() < 0.2 else {}

    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "silent", "tool", "calls", "calls"])
        if role == "silent":
            messages.append({"role": "assistant", "content": ""})
        elif role != "calls":
            messages.append(user(role) | ({"tool_call_id": "lost"} if role == "tool" else named()))
        else:
            ids = [
                rng.choice([f"{rng.getrandbits(36):09x}", f"toolu_{rng.random()}", None])
                for _ in range(rng.randint(1, 3))
            ]
            shapes = ['{{"key": "{}"}}'] * 3 + ['{{"key": "{}', '["{}"]']
            calls = [
                {"id": each, "function": {"name": "f", "arguments": rng.choice(shapes).format(mark())}} for each in ids
            ]
            reply = {"content": rng.choice([None, mark()]), "reasoning": rng.choice([None, "Hm."]), "tool_calls": calls}
            answered = rng.sample(ids, rng.choice([len(ids)] * 3 + [len(ids) - 1]))
            messages += [
                {"role": "assistant"} | reply | named(),
                *(user("tool") | {"tool_call_id": each} for each in answered),
            ]
    return messages


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_messages_in_any_order(tokenizer, templates, count):
    def check(name):
        rng = random.Random(name)
        for _ in range(count):
            has_tools = rng.random() < 0.7 or not takes_no_tools(tokenizer, templates[name])
            body = {"messages": random_conversation(rng), "tools": [tool_for("chat")] if has_tools else None}
            shape = [(each["role"], len(each.get("tool_calls", ()))) for each in body["messages"]]
            try:
                text = rendered("chat", body, tokenizer, templates[name]).text
            except InvalidInputError as error:
                return has_tools, shape, str(error)
            if lost := marks_in(body) - marks_in(text):
                return (
                    has_tools,
                    shape,
                    [(at, each["role"]) for at, each in enumerate(body["messages"]) if marks_in(each) & lost],
                )
        return None

    assert failures(templates, check) == {}


def test_a_template_that_writes_reasoning_gets_all_of_the_current_turns(tokenizer, templates):
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
    tools, thoughts = [tool_for("chat")], [mark(), mark()]
    fields = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thoughts[0])
    result = {"role": "tool", "tool_call_id": "a" * 9, "name": "f", "content": "So."}
    ideal = [user(), {"role": "assistant", "content": "", "tool_calls": [call], **fields}, result]

    def reasons(name):
        with contextlib.suppress(InvalidInputError):
            return thoughts[0] in tokenizer.render_chat(ideal, templates[name], tools=tools, add_generation_prompt=True)

    blocks = [{"type": "thinking", "thinking": each} for each in thoughts]
    blocks += [{"type": "text", "text": "So."}, {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}]
    answer = [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "So."}]
    turns = [user(), {"role": "assistant", "content": blocks}, {"role": "user", "content": answer}, user("system")]
    items = [{"type": "reasoning", "summary": [{"text": each}]} for each in thoughts]
    items += [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": "So."}]
    names = [*filter(reasons, templates), "mistralai-Ministral-3-14B-Reasoning-2512"]
    assert len(names) > 30
    for route, body in (("messages", {"messages": turns}), ("responses", {"input": [user(), *items]})):
        request = functools.partial(rendered, route, body | {"tools": [tool_for(route)]}, tokenizer)
        assert failures(names, lambda name, ask=request: set(thoughts) - marks_in(ask(templates[name]).text)) == {}


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]
    size: tuple[int, float | None] = (1, None)


class Tree(pydantic.BaseModel):
    children: list["Tree | Leaf"]
    labels: dict[str, set[int]] = {}
    mode: Literal[1, "a", None] = 1
    anything: Any = None


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {},
        Tree.model_json_schema(),
        {"properties": {"a": True, "b": {"type": ["array", "null"]}, "c": {"type": "array"}}},
    ],
    ids=["none", "empty", "pydantic", "loose"],
)
def test_no_schema_is_refused(tokenizer, templates, schema):
    function = {"name": mark()} | ({} if schema is None else {"parameters": schema})
    body = {"messages": [user()], "tools": [{"type": "function", "function": function}]}
    assert (
        failures(
            templates, lambda name: marks_in(body) - marks_in(rendered("chat", body, tokenizer, templates[name]).text)
        )
        == {}
    )
