"""Every place in a full request, holding each kind of wrong value in turn."""

import json

import httpx
import pytest

from tests.support.agents import tools

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object"}
WRONG = [None, 1.5, "x\ud800", [[]], {"type": []}]
CALL = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "Noon"}]},
        ],
        "tools": tools("clock"),
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools("clock")}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "completions": {
        "prompt": "A",
        "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ", "disable_any_whitespace": False},
    },
    "responses": {
        "instructions": "Be brief",
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "A"}]},
            {"type": "reasoning", "content": [{"text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "clock", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Noon"},
            {"type": "custom_tool_call", "namespace": "n", "name": "p", "input": "A"},
            {"type": "tool_search_output", "tools": [{"type": "function", "name": "g"}]},
            {"type": "web_search_call", "action": {}},
            {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "A"}]},
            {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": "QQ=="}]},
        ],
        "tools": [
            {"type": "function", "name": "clock", "parameters": SCHEMA},
            {
                "type": "namespace",
                "name": "n",
                "description": "A",
                "tools": [{"type": "custom", "name": "p", "format": {}}],
            },
        ],
        "tool_choice": {"type": "function", "name": "clock"},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief"}],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "c", "name": "clock", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Noon"}]},
            {"role": "user", "content": [{"type": "document", "title": "A", "source": {"type": "text", "data": "A"}}]},
            {
                "role": "system",
                "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}}],
                "output_config": {"effort": "low"},
            },
        ],
        "tools": [{"name": "clock", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "clock"},
        "thinking": {"type": "enabled"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


def spoilt(value):
    """Yields copies of a value, each with one part replaced."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: other} for other in [*WRONG, *spoilt(part)])
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in [*WRONG, *spoilt(part)])


@pytest.mark.parametrize("route", BODIES)
def test_none_is_a_server_error(client, route):
    headers = {"x-api-key": client.api_key, "Content-Type": "application/json"}
    with httpx.Client(base_url=str(client.base_url), headers=headers, timeout=60) as http:

        def status(body):
            return http.post(route, content=json.dumps(body | {"max_tokens": 1, "max_output_tokens": 1})).status_code

        assert status(BODIES[route]) == 200
        assert [body for body in spoilt(BODIES[route]) if status(body) not in (200, 400)] == []
