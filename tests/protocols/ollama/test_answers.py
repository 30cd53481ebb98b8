"""/api/chat and /api/generate through Ollama's client and LangChain, against the same server's OpenAI routes."""

import json
import math
import time

import ollama
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM

from benchmarks.launch import launch
from outlast import SamplingParams
from outlast.protocols.ollama.bodies import RunBody
from tests.support import vision
from tests.support.agents import WEATHER, hermes_call, tools

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "num_predict": 12}
CALL = hermes_call("weather", '{"city": "Zürich", "days": 2}')


def openai_chat(http, messages=ASK, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 12} | fields
    return http.post("/v1/chat/completions", json=body).raise_for_status().json()


def shown(http, token_ids):
    return http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {}),
        ({"temperature": 2, "seed": 5, "top_k": 7, "top_p": 0.8, "min_p": 0.01}, None),
        ({"presence_penalty": -2, "frequency_penalty": -1, "repeat_penalty": 0.5, "repeat_last_n": 3}, None),
        ({"temperature": None, "seed": 5}, {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 5}),
        ({"num_ctx": 8, "num_gpu": 0, "mirostat": 0, "typical_p": 1, "made_up": 1}, {}),
    ],
)
def test_options_give_the_answer_of_the_same_fields(client, http, options, fields):
    expected = openai_chat(http, **options if fields is None else fields)
    whole = client.chat("m:latest", ASK, options=GREEDY | options)
    *parts, last = client.chat("m", ASK, options=GREEDY | options, stream=True)
    text = expected["choices"][0]["message"]["content"]
    assert (whole.model, whole.message.content) == ("m:latest", text)
    assert ("".join(part.message.content for part in parts), any(part.done for part in parts)) == (text, False)
    assert client.generate("m", "Hello", options=GREEDY | options).response == text
    for each in (whole, last):
        counts = expected["usage"]["prompt_tokens"], expected["usage"]["completion_tokens"]
        assert (each.done, each.done_reason, each.prompt_eval_count, each.eval_count) == (True, "length", *counts)
        assert 1 < each.load_duration + each.prompt_eval_duration + each.eval_duration < each.total_duration < 6e10
        assert min(each.prompt_eval_duration, each.eval_duration) > 1000


def test_curl_gets_lines_of_json_without_asking_for_a_stream(http, say):
    say("One two three")
    body = json.dumps({"model": "m", "prompt": "Hi", "options": {"stop": ["three"], "num_predict": -1}})
    reply = http.post("/llm/api/generate", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    chunks = list(map(json.loads, reply.text.splitlines()))
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert ("".join(chunk["response"] for chunk in chunks), chunks[-1]["done_reason"]) == ("One two ", "stop")


def test_a_stream_that_waits_stays_json(stage, http):
    worker = stage[0].worker()
    worker.suspend()
    try:
        with http.stream("POST", "/api/chat", json={"messages": ASK, "options": GREEDY}) as reply:
            time.sleep(1.2)  # past a keep-alive of the other protocols
            worker.resume()
            assert [json.loads(line)["done"] for line in reply.iter_lines()][-1]
    finally:
        worker.resume()


def test_an_error_in_a_stream_reaches_the_client(client, say):
    say('{"city": "Bern"')
    with pytest.raises(ollama.ResponseError, match="No token is left"):
        list(client.chat("m", ASK, format=WEATHER, stream=True))


def test_thinking_and_calls_and_their_way_back(client, http, say):
    say(*[f"<think>Hm.</think>Let me see.\n{CALL}\n{hermes_call('clock', '{}')}"] * 2)
    request = {"tools": tools("weather", "clock"), "think": True}
    whole = client.chat("m", ASK, **request)
    parts = [part.message for part in client.chat("m", ASK, **request, stream=True)]
    for messages in ([whole.message], parts):
        calls = [(call.function.name, call.function.arguments) for each in messages for call in each.tool_calls or ()]
        assert calls == [("weather", {"city": "Zürich", "days": 2}), ("clock", {})]
        assert ["".join(getattr(each, name) or "" for each in messages) for name in ("thinking", "content")] == [
            "Hm.",
            "Let me see.",
        ]
    results = [{"role": "tool", "tool_name": name, "content": f"From {name}"} for name in ("weather", "clock")]
    calls = [{"type": "function", "function": call.function.model_dump()} for call in whole.message.tool_calls]
    same = {"role": "assistant", "reasoning": "Hm.", "content": "Let me see.", "tool_calls": calls}
    expected = openai_chat(http, [*ASK, same, *results], logprobs=True)
    got = client.chat("m", [*ASK, whole.message, *results], options=GREEDY, logprobs=True)
    assert got.logprobs[0].logprob == expected["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_a_call_that_is_cut_short_is_not_made(client, say):
    say(CALL)
    whole = client.chat("m", ASK, tools=tools("weather"))
    say(CALL)
    cut = client.chat("m", ASK, tools=tools("weather"), options={"num_predict": whole.eval_count - 8})
    assert (len(whole.message.tool_calls), cut.message.tool_calls, cut.done_reason) == (1, None, "length")


def test_generate_takes_a_system_prompt_thinking_and_its_own_context(client, http, say):
    say("<think>Hm.</think>Yes", "No")
    first = client.generate("m", "One", system="Be brief")
    turn = "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nOne<|im_end|>\n<|im_start|>assistant\n"
    assert (first.thinking, first.response) == ("Hm.", "Yes")
    assert shown(http, first.context) == f"{turn}<think>Hm.</think>Yes</s>"
    *_, second = client.generate("m", "Two", context=first.context, think=False, stream=True)
    turn = "<|im_start|>user\nTwo<|im_end|>\n<|im_start|>assistant\n<think></think>"
    assert shown(http, second.context) == f"{shown(http, first.context)}{turn}No</s>"
    assert client.generate("m", "Two", context=[9] * 5000, options=GREEDY).prompt_eval_count == 2048 * 3 // 4


def test_raw_and_suffix_are_completions(client, http, say):
    for fields, own in (({}, {"raw": True}), ({"suffix": "b"}, {})):
        body = {"prompt": "return ", "temperature": 0, "max_tokens": 12} | fields
        expected = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        got = client.generate("m", "return ", options=GREEDY, **fields, **own)
        assert (got.response, got.context) == (expected, None)
    say("a + b<|file_sep|>more")
    assert client.generate("m", "return ", suffix="\n").response == "a + b"


def test_the_last_message_is_continued_if_it_is_the_assistants(client, http):
    messages = [*ASK, {"role": "assistant", "content": "Well,"}]
    expected = openai_chat(http, messages, continue_final_message=True)["choices"][0]["message"]["content"]
    assert client.chat("m", messages, options=GREEDY).message.content == expected


def test_an_empty_last_message_of_the_assistant_is_no_turn(client):
    plain, padded = (client.chat("m", ASK + more, options=GREEDY) for more in ([], [{"role": "assistant"}]))
    assert (padded.prompt_eval_count, padded.message) == (plain.prompt_eval_count, plain.message)


def test_format(client):
    answer = json.loads(client.chat("m", ASK, format=WEATHER, think=False, options={"seed": 1}).message.content)
    assert (answer["city"] in ("Zürich", "007"), 1 <= answer["days"] <= 9) == (True, True)
    assert client.generate("m", "Hi", format="json", think=False, options=GREEDY).response.lstrip().startswith("{")


def test_logprobs(client, http):
    expected = openai_chat(http, logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    body = {"messages": ASK, "options": GREEDY, "logprobs": True, "top_logprobs": 2}
    assert http.post("/api/chat", json=body | {"stream": False}).json()["logprobs"] == expected
    parts = client.generate("m", "Hello", options=GREEDY, logprobs=True, stream=True)
    assert [each.logprob for part in parts for each in part.logprobs or ()] == [each["logprob"] for each in expected]


def test_a_long_chat_loses_its_oldest_turns_unless_it_forbids_that(client, http):
    system = [{"role": "system", "content": "Be brief"}]
    turns = [{"role": role, "content": f"{at} " * 40} for at in range(100, 130) for role in ("user", "assistant")]
    chats = [system + turns[at:] + ASK for at in range(0, len(turns), 2)]
    fitting = next(chat for chat in chats if http.post("/tokenize", json={"messages": chat}).json()["count"] <= 1536)
    expected, got = openai_chat(http, fitting), client.chat("m", chats[0], options=GREEDY)
    assert got.prompt_eval_count == expected["usage"]["prompt_tokens"] > 1000
    assert got.message.content == expected["choices"][0]["message"]["content"]
    for body in (
        {"messages": chats[0], "truncate": False},
        {"messages": [*ASK, {"role": "user", "content": "1 " * 3000}]},
    ):
        assert "maximum context length" in http.post("/api/chat", json=body).json()["error"]


def test_langchain(stage, say):
    class Weather(pydantic.BaseModel):
        """Tells the weather."""

        city: str

    settings = {"base_url": stage[0].url, "client_kwargs": {"headers": {"Authorization": "Bearer secret"}}}
    model = ChatOllama(model="m", validate_model_on_init=True, reasoning=True, **settings)
    say(f"<think>Hm.</think>{hermes_call('Weather', json.dumps({'city': 'Bern'}))}", "Sunny.", '{"city": "Chur"}', "Hi")
    asked = model.bind_tools([Weather]).invoke(history := [HumanMessage("Weather?")])
    [call] = asked.tool_calls
    assert (call["name"], call["args"], asked.additional_kwargs) == (
        "Weather",
        {"city": "Bern"},
        {"reasoning_content": "Hm."},
    )
    answer = model.invoke([*history, asked, ToolMessage("sun", tool_call_id=call["id"])])
    assert answer.content == "Sunny."
    assert answer.usage_metadata["input_tokens"] > asked.usage_metadata["output_tokens"] > 5
    assert model.with_structured_output(Weather).invoke("Where?") == Weather(city="Chur")
    assert "".join(OllamaLLM(model="m", **settings).stream("Hello")) == "Hi"


@pytest.mark.exhaustive
def test_images(tiny_qwen_vl, seeing):
    png = vision.saved(vision.noise(60, 90))
    parts = [{"type": "image_url", "image_url": vision.data_url(png)}, {"type": "text", "text": "What is it?"}]
    [expected] = seeing.chat([{"role": "user", "content": parts}], SamplingParams(temperature=0, max_tokens=12))
    with launch(tiny_qwen_vl, "--served-model-name=v") as server, ollama.Client(server.url) as client:
        chat = client.chat("v", [{"role": "user", "content": "What is it?", "images": [png]}], options=GREEDY)
        generated = client.generate("v", "What is it?", images=[png], options=GREEDY)
        assert chat.message.content == generated.response == expected.outputs[0].text
        assert "vision" in client.show("v").capabilities
        with pytest.raises(ollama.ResponseError, match="image"):
            client.generate("v", "What is it?", images=[b"no picture"])


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), (2.5, 2.5), ("300", 300), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("+5m", 300)]
    + [(given, math.inf) for given in (-1, "-1", "-1m", 10**12)],
)
def test_keep_alive_is_read_as_go_reads_it(given, seconds):
    assert RunBody(keep_alive=given).keep_alive == seconds
