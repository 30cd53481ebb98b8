"""Each field in the sources of vLLM and of llama.cpp's server works, is ignored, or is refused with the reason."""

import ast
import inspect
import json
import re

import httpx
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import outlast
from benchmarks.launch import launch
from outlast.protocols.anthropic.messages_input import MessagesBody
from outlast.protocols.openai.responses_input import ResponsesBody
from outlast.protocols.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from outlast.protocols.unused_fields import IGNORED, REFUSED, account_for_unused
from tests.support.checkpoints import reference_logprobs, save_model
from tests.support.published import llama_cpp_source, vllm_source

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"messages": [{"role": "user", "content": "A"}]}
BODIES = {COMPLETIONS: {"prompt": "A"}, CHAT: ASK, RESPONSES: {"input": "A"}, MESSAGES: ASK}
CHAT_FILE, COMPLETION_FILE, RESPONSES_FILE = (
    f"entrypoints/openai/{name}/protocol.py" for name in ("chat_completion", "completion", "responses")
)
MESSAGES_FILE, TOKENIZE_FILE = "entrypoints/anthropic/protocol.py", "entrypoints/serve/tokenize/protocol.py"


def vllm_fields(file, name):
    tree = ast.parse((vllm_source() / "vllm" / file).read_text())
    [found] = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
    fields = {node.target.id for node in found.body if isinstance(node, ast.AnnAssign)}
    assert fields
    return {field for field in fields if not field.startswith("_")}


def post(server, path, **fields):
    return httpx.post(server.url + path, json=BODIES[path] | fields, timeout=60)


def choice(server, path=COMPLETIONS, **fields):
    reply = post(server, path, **{"temperature": 0, "return_token_ids": True} | fields)
    assert reply.is_success, reply.text
    return reply.json()["choices"][0]


@pytest.mark.parametrize(
    ("file", "name", "body"),
    [
        (CHAT_FILE, "ChatCompletionRequest", ChatBody),
        (COMPLETION_FILE, "CompletionRequest", CompletionBody),
        (RESPONSES_FILE, "ResponsesRequest", ResponsesBody),
        (MESSAGES_FILE, "AnthropicMessagesRequest", MessagesBody),
        (MESSAGES_FILE, "AnthropicCountTokensRequest", MessagesBody),
        (TOKENIZE_FILE, "TokenizeCompletionRequest", TokenizeBody),
        (TOKENIZE_FILE, "TokenizeChatRequest", TokenizeBody),
        (TOKENIZE_FILE, "DetokenizeRequest", DetokenizeBody),
    ],
)
def test_every_request_field_of_vllm_is_sorted(file, name, body):
    assert not vllm_fields(file, name) - {*body.model_fields, *REFUSED, *IGNORED}


@pytest.mark.parametrize(
    "name", ["SamplingParams", "BeamSearchParams", "StructuredOutputsParams", "RepetitionDetectionParams"]
)
def test_every_python_parameter_of_vllm_is_taken(name):
    assert vllm_fields("sampling_params.py", name) <= inspect.signature(getattr(outlast, name)).parameters.keys()


def test_every_request_field_of_llama_cpp_is_sorted():
    folder = llama_cpp_source() / "tools" / "server"
    schema = (folder / "server-schema.cpp").read_text().partition("tts_inp")[0]  # speech comes after text
    fields = set(re.findall(r'(?m)^\s*(?:add\(\(new field_\w+|->add_alias)\("([\w.]+)"', schema))
    fields |= set(re.findall(r'json_value\(body, "(\w+)"', (folder / "server-common.cpp").read_text()))
    assert {"mirostat", "grammar", "thinking_budget_tokens"} <= fields
    assert not fields - {*ChatBody.model_fields, *REFUSED, *IGNORED}


def test_a_field_that_is_refused_says_why_on_every_route(server):
    for at, name in enumerate(REFUSED):
        path = list(BODIES)[at % len(BODIES)]
        reply = post(server, path, max_tokens=1, **{name: 2})
        assert reply.status_code == 400
        assert f"{name} is not supported: Outlast has no " in reply.json()["error"]["message"]


def test_llama_cpps_defaults_change_nothing(server):
    defaults = {
        "mirostat": 0,
        "mirostat_tau": 5.0,
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "xtc_probability": 0.0,
        "xtc_threshold": 0.1,
        "dry_multiplier": 0.0,
        "dry_base": 1.75,
        "dry_sequence_breakers": ["\n"],
        "dynatemp_range": 0.0,
        "adaptive_target": -1.0,
        "samplers": "edskypmxt",
        "repeat_penalty": 1.0,
        "repeat_last_n": 64,
        "n_predict": -1,
        "n_probs": 0,
        "min_keep": 0,
        "grammar": "",
        "logit_bias": [],
        "lora": [],
        "cache_prompt": True,
        "reasoning_format": "auto",
        "reasoning_budget_tokens": -1,
    }
    assert choice(server, CHAT, max_tokens=9, **defaults) == choice(server, CHAT, max_tokens=9)


def test_an_ignored_field_is_logged_once(caplog):
    for _ in range(2):
        account_for_unused({"sse_ping_interval": 1, "session_id": None})
    assert caplog.messages == ["The request field sse_ping_interval is ignored: it has no meaning in Outlast."]


def test_a_reply_has_every_field_that_vllms_has(server):
    chat, text, response = (post(server, path, max_tokens=1).json() for path in (CHAT, COMPLETIONS, RESPONSES))
    for file, name, reply in (
        (CHAT_FILE, "ChatCompletionResponse", chat),
        (CHAT_FILE, "ChatCompletionResponseChoice", chat["choices"][0]),
        (CHAT_FILE, "ChatMessage", [*chat["choices"][0]["message"], "tool_calls"]),  # left out when there are none
        (COMPLETION_FILE, "CompletionResponse", text),
        (COMPLETION_FILE, "CompletionResponseChoice", text["choices"][0]),
        (RESPONSES_FILE, "ResponsesResponse", response),
    ):
        assert vllm_fields(file, name) <= set(reply)
    assert post(server, CHAT, max_tokens=1, return_prompt_text=True).json()["prompt_text"].endswith("assistant\n")


SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": r'root ::= "{\"a\":" [7] "}"'},
        {"json_schema": SCHEMA},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
    ],
)
def test_llama_cpps_constraints(server, fields):
    assert json.loads(choice(server, max_tokens=200, **fields)["text"]) == {"a": 7}
    assert json.loads(choice(server, CHAT, max_tokens=200, **fields)["message"]["content"]) == {"a": 7}


def test_repeat_penalty_counts_the_last_tokens(server, reference):
    ids, allowed, penalize = [40, 41, 42, 43], list(range(40, 48)), RepetitionPenaltyLogitsProcessor(9.0)
    got = choice(server, prompt=ids, n_predict=20, repeat_penalty=9, repeat_last_n=3, allowed_token_ids=allowed)
    for _ in range(20):
        logits = penalize(torch.tensor([ids[-3:]]), reference(torch.tensor([ids])).logits[:, -1].detach())
        ids.append(allowed[logits[0, allowed].argmax()])
    assert got["token_ids"] == ids[4:]


def test_false_as_a_bias_bans_a_token(server):
    [best] = choice(server, max_tokens=1)["token_ids"]
    assert choice(server, max_tokens=1, logit_bias=[[best, False]])["token_ids"] != [best]


def test_logprob_token_ids(server, reference):
    asked = {"logprob_token_ids": [300, 9], "max_tokens": 1, "return_tokens_as_token_ids": True}
    text = choice(server, prompt=[5, 6], logprobs=1, **asked)
    expected = reference_logprobs(reference, [5, 6])[-1]
    scores = {f"token_id:{token}": float(expected[token]) for token in (*text["token_ids"], 300, 9)}
    assert text["logprobs"]["top_logprobs"] == [pytest.approx(scores, abs=0.02)]
    [position] = choice(server, CHAT, logprobs=True, **asked)["logprobs"]["content"]
    assert {each["token"] for each in position["top_logprobs"]} == {position["token"], "token_id:300", "token_id:9"}


def test_a_repeating_answer_ends(server):
    looping = {"allowed_token_ids": [40], "repetition_detection": {"max_pattern_size": 2, "min_count": 3}}
    got = choice(server, CHAT, **looping)
    assert (got["token_ids"], got["finish_reason"], got["stop_reason"]) == (
        [40] * 3,
        "repetition",
        "repetition_detected",
    )
    message = post(server, MESSAGES, max_tokens=9, **looping).json()
    assert (message["stop_reason"], message["stop_sequence"]) == ("max_tokens", None)
    assert re.search(r'finished_reason="repetition".*} 2', httpx.get(f"{server.url}/metrics").text)


def test_top_p_0_is_greedy(server):
    assert choice(server, temperature=2, top_p=0, n=2) == choice(server)


@pytest.mark.parametrize("field", [{"max_tokens": 10**9}, {"max_completion_tokens": 2049}, {"n_predict": -1}])
def test_a_limit_beyond_the_context_is_answered_up_to_it(server, field):
    got = choice(server, prompt=[5] * 2020, ignore_eos=True, **field)
    assert (len(got["token_ids"]), got["finish_reason"]) == (28, "length")


def test_the_operators_cap_holds_on_every_route(tiny):
    with launch(tiny, "--override-generation-config", '{"max_new_tokens": 4}') as server:
        for path in BODIES:
            for asked, given in ((12, 4), (3, 3), (10**9, 4)):
                reply = post(server, path, max_tokens=asked, max_output_tokens=asked, min_tokens=asked).json()
                assert reply["usage"].get("completion_tokens", reply["usage"].get("output_tokens")) == given
        assert reply["stop_reason"] == "max_tokens"


def test_top_logprobs_with_no_limit_on_a_long_context(tmp_path):
    with launch(save_model(tmp_path, max_position_embeddings=262_144, num_hidden_layers=1)) as server:
        got = choice(server, CHAT, logprobs=True, top_logprobs=20, logit_bias={"1": 100})
        assert [len(each["top_logprobs"]) for each in got["logprobs"]["content"]] == [20]
