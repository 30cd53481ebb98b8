import json

import httpx
import pytest

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {COMPLETIONS: {"prompt": "A"}, CHAT: {"messages": [{"role": "user", "content": "A"}], "max_tokens": 1}}
JSON = {"Content-Type": "application/json"}


def refusal(server, path, content, headers=JSON):
    reply = httpx.post(server.url + path, content=content, headers=headers, timeout=30)
    body = reply.json()
    assert (reply.status_code, body["code"], body["type"]) == (400, 400, "BadRequestError")
    assert body == {"object": "error", "error": body["error"], **body["error"]}
    assert httpx.post(server.url + COMPLETIONS, json=VALID[COMPLETIONS]).status_code == 200
    return body


@pytest.mark.parametrize(
    ("path", "fields", "parameter", "message"),
    [
        (COMPLETIONS, {"prompt": [5] * 2049, "stream": True}, "prompt", "maximum context length is 2048 tokens"),
        (COMPLETIONS, {"prompt": [5] * 2048}, "prompt", "no room for an answer"),
        (COMPLETIONS, {"prompt": [[5], [517]]}, "prompt", "0 to 516"),
        (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": None}, "prompt", "prompt"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt", "prompt"),
        (COMPLETIONS, {"prompt": ["A"] * 5, "n": 1024}, "prompt", "4,096 sequences"),
        (COMPLETIONS, {"logprob_token_ids": [1]}, "logprob_token_ids", "needs logprobs"),
        (COMPLETIONS, {"grammar": "root ::= ("}, "grammar", "cannot be enforced"),
        (COMPLETIONS, {"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema", "Give one"),
        (COMPLETIONS, {"n_predict": 0}, "n_predict", "at least 1"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens", "0 with echo"),
        (COMPLETIONS, {"max_tokens": "many"}, "max_tokens", "integer"),
        (COMPLETIONS, {"temperature": float("nan")}, "temperature", "finite"),
        (COMPLETIONS, {"n": 10**30}, "n", "1,024"),
        (COMPLETIONS, {"priority": 2**64, "stream": True}, "priority", "between"),
        (COMPLETIONS, {"logit_bias": {"517": 1}}, "logit_bias", "0 to 516"),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias", "integer"),
        (COMPLETIONS, {"stop": ["x"] * 500_000}, "stop", "1,024"),
        (COMPLETIONS, {"stream_options": {}}, "stream_options", "needs stream"),
        (COMPLETIONS, {"suffix": "x"}, "suffix", "fill-in-the-middle"),
        (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "Give one"),
        (COMPLETIONS, {"guided_json": "{"}, "guided_json", "cannot be read"),
        (COMPLETIONS, {"prompt": [1, 2.5]}, "prompt", "prompt.1: Input should be a valid integer"),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}, "prompt_embeds", "not supported"),
        (COMPLETIONS, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 1024}, "logprobs", "4,000,000"),
        (CHAT, {"messages": [{"role": "user"}] * 10_001}, "messages", "10,000"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", "at least 1"),
        ("/v1/responses", {}, "input", "a text or a list"),
        (CHAT, {"messages": []}, "messages", "empty"),
        (CHAT, {"messages": [{"content": "A"}]}, "messages", "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"image_url": "data:,"}]}]}, "messages", "text only"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools", "a function with a name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        ("/detokenize", {"tokens": [2**70]}, "tokens", "0 to 516"),
        ("/tokenize", {}, "prompt", "prompt or messages"),
        ("/v1/embeddings", {"input": "A"}, "model", "cannot make embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_field_and_the_limit_are_named(server, path, fields, parameter, message):
    body = refusal(server, path, json.dumps(VALID.get(path, {}) | fields))
    assert body["param"] == parameter
    assert message in body["message"]


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@pytest.mark.parametrize("fields", [{"chat_template": "x"}, {"chat_template_kwargs": {"chat_template": "x"}}])
def test_a_clients_template_is_refused_on_every_route(server, path, fields):
    assert "--trust-request-chat-template" in refusal(server, path, json.dumps(VALID[CHAT] | fields))["message"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "A", "seed": ' + b"9" * 5000 + b"}", "4,300"),
        (b'{"prompt": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nest 200 deep"),
        (b'{"prompt": [' + b"1," * 2 * 10**6 + b"1]}", "1,000,000"),
        (b'{"prompt": "' + b"x" * (17 << 20) + b'"}', "16,777,216 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_bodies_that_are_broken_or_too_large(server, content, message):
    assert message in refusal(server, COMPLETIONS, content)["message"]


def test_a_chunked_body_is_limited_too(server):
    assert "16,777,216 bytes" in refusal(server, COMPLETIONS, (b" " * (1 << 20) for _ in range(17)))["message"]


def test_a_form_post_is_told_what_to_send(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert "Content-Type: application/json" in refusal(server, COMPLETIONS, '{"prompt": "A"}', form)["message"]


def test_a_failure_after_the_stream_began_is_an_event(server):
    body = {"prompt": "A", "stream": True, "allowed_token_ids": [1], "min_tokens": 1}
    lines = httpx.post(server.url + COMPLETIONS, json=body).text.splitlines()
    error, done = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    assert ("No token is left" in json.loads(error)["error"]["message"], done) == (True, "[DONE]")
