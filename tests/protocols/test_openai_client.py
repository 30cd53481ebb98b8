"""The official client against a real server, with the Python API as the reference."""

import json
import math

import httpx
import openai
import pytest

from outlast import SamplingParams
from tests.support import PROSE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's warning about /v1/completions

MESSAGES = [{"role": "user", "content": "Where is the ferry?"}]
SEEDED = {"seed": 4, "max_tokens": 24, "n": 2}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as connected:
        yield connected


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 2048), ("alias", 2048)]
    assert client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        client.completions.create(model="other", prompt="A")


def test_chat_whole_and_streamed(client, llm):
    [expected] = llm.chat(MESSAGES, SamplingParams(**SEEDED, logprobs=2), use_tqdm=False)
    request = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **SEEDED}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))

    assert whole.usage.prompt_tokens == chunks[-1].usage.prompt_tokens == len(expected.prompt_token_ids)
    generated = sum(len(output.token_ids) for output in expected.outputs)
    assert (whole.usage.completion_tokens, chunks[-1].usage.completion_tokens) == (generated, generated)
    assert chunks[-1].choices == []
    for choice, output in zip(whole.choices, expected.outputs, strict=True):
        opening, *parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert (opening.delta.role, opening.delta.content) == ("assistant", "")
        assert choice.message.content == "".join(part.delta.content for part in parts) == output.text
        assert choice.finish_reason == parts[-1].finish_reason == output.finish_reason
        entries = choice.logprobs.content
        assert entries == [entry for part in parts for entry in part.logprobs.content]
        assert [entry.logprob for entry in entries] == [
            at[id].logprob for id, at in zip(output.token_ids, output.logprobs, strict=True)
        ]
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_logprobs_carry_the_true_bytes_of_half_a_character(client, llm):
    first_half = llm.get_tokenizer().encode("é", add_special_tokens=False)[0]
    reply = client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        max_completion_tokens=1,
        logprobs=True,
        top_p=1e-9,
        logit_bias={first_half: 100},
    )
    assert (reply.choices[0].message.content, reply.choices[0].logprobs.content[0].bytes) == ("", [0xC3])


@pytest.mark.parametrize("stream", [False, True])
def test_completions_number_their_choices_prompt_by_prompt(client, llm, stream):
    expected = llm.generate(["The river", "A bridge"], SamplingParams(**SEEDED, stop="e"), use_tqdm=False)
    for prompts in ([result.prompt for result in expected], [result.prompt_token_ids for result in expected]):
        reply = client.completions.create(model="alias", prompt=prompts, stop="e", stream=stream, **SEEDED)
        texts = [""] * 4
        for choice in [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]:
            texts[choice.index] += choice.text
        assert texts == [output.text for result in expected for output in result.outputs]


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, llm, max_tokens, stream):
    [expected] = llm.generate("The river", SamplingParams(seed=1, max_tokens=3, logprobs=1, prompt_logprobs=1))
    ids = expected.prompt_token_ids + expected.outputs[0].token_ids[:max_tokens]
    positions = expected.prompt_logprobs + expected.outputs[0].logprobs
    reply = client.completions.create(
        model="tiny",
        prompt="The river",
        echo=True,
        logprobs=1,
        seed=1,
        max_tokens=max_tokens,
        stream=stream,
        extra_body={"return_tokens_as_token_ids": True},
    )
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(part.text for part in parts) == "The river" + (expected.outputs[0].text if max_tokens else "")
    assert [token for part in parts for token in part.logprobs.tokens] == [f"token_id:{token}" for token in ids]
    assert [value for part in parts for value in part.logprobs.token_logprobs] == [
        position and position[token].logprob for token, position in zip(ids, positions, strict=False)
    ]


def test_usage_reports_cached_tokens(client):
    first, second = (client.completions.create(model="tiny", prompt=PROSE[500:900]).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (second.prompt_tokens - 1) // 16 * 16


def test_null_means_unset_and_unknown_fields_are_ignored(server):
    body = {"prompt": "A", "model": None, "max_tokens": None, "stop": None, "colour": "red", "ignore_eos": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, headers={"X-Request-Id": "mine"}).json()
    assert (reply["id"], reply["model"], reply["usage"]["completion_tokens"]) == ("cmpl-mine", "tiny", 16)


def test_a_final_message_can_be_continued_and_echoed(client):
    messages = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    extra = {"continue_final_message": True, "echo": True, "return_token_ids": True}
    reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=2, extra_body=extra)
    assert reply.choices[0].message.content.startswith("It is")
    text = httpx.post(str(client.base_url.join("/detokenize")), json={"tokens": reply.prompt_token_ids}).json()[
        "prompt"
    ]
    assert text.endswith("assistant\nIt is")


def test_beams_and_best_of(client, llm):
    for fields in ({"use_beam_search": True, "n": 2}, {"best_of": 3, "seed": 1}):
        [expected] = llm.generate("A", SamplingParams(**fields), use_tqdm=False)
        reply = client.completions.create(model="tiny", prompt="A", extra_body=fields)
        assert [choice.text for choice in reply.choices] == [output.text for output in expected.outputs]


def test_tokenize_agrees_with_transformers(server, llm):
    def tokenize(**body):
        return httpx.post(f"{server.url}/tokenize", json=body).json()

    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("Hé there")
    assert tokenize(prompt="Hé there", return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 2048,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    chat_ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False, opening="So")
    assert tokenize(messages=MESSAGES, chat_template_kwargs={"opening": "So"})["tokens"] == chat_ids


def test_text_offsets_index_the_text(client, llm):
    x = llm.get_tokenizer().convert_tokens_to_ids("x")
    [choice] = client.completions.create(
        model="tiny", prompt="hé 世 a", echo=True, logprobs=0, max_tokens=2, logit_bias={x: 100}
    ).choices
    assert (choice.text, choice.logprobs.text_offset) == ("hé 世 axx", [0, 0, 1, 1, 2, 3, 3, 3, 4, 6, 7])


def test_loose_forms_that_vllm_serves(server):
    parts = [{"text": "A"}, {"type": "refusal", "refusal": "B"}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "logit_bias": {"5": "1", "6": -math.inf}}
    body["response_format"] = {"type": "text", "json_schema": None}
    assert httpx.post(f"{server.url}/v1/chat/completions", content=json.dumps(body)).status_code == 200
