"""A real server with more models than fit its budget."""

import contextlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.launch import launch
from tests.support import jobs, wait_until
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_model
from tests.support.stored import finished, lines_of, rows_in, start_batch

pytestmark = pytest.mark.slow

GREEDY = {"prompt": [7, 8, 9], "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 1}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "return_prompt_text": True}
ROOM_FOR_ONE = ["--kv-cache-memory-bytes=40M", "--memory-budget-bytes=200M"]


class Client(httpx.Client):
    def __init__(self, server):
        super().__init__(base_url=server.url, timeout=60)
        self.server = server

    def complete(self, model, **fields):
        return self.post("/v1/completions", json=GREEDY | {"model": model} | fields)

    def answer(self, model, **fields):
        return self.complete(model, **fields).raise_for_status().json()["choices"]

    def statuses(self):
        return {entry["id"]: entry["status"] for entry in self.get("/v1/models").json()["data"]}

    def metric(self, name):
        samples = (
            each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples
        )
        totals = {}
        for each in filter(lambda sample: sample.name == name, samples):
            totals[each.labels["model_name"]] = totals.get(each.labels["model_name"], 0) + each.value
        return totals

    def workers(self):
        return [child for child in self.server.process.children() if "outlast.worker" in child.cmdline()]

    @contextlib.contextmanager
    def frozen_stream(self, model):
        """Yields the lines of an open stream and a function that lets its worker, the only one, go on."""
        self.answer(model)
        [worker] = self.workers()
        worker.suspend()
        with self.stream("POST", "/v1/completions", json=GREEDY | {"model": model, "stream": True}) as response:
            try:
                yield response.iter_lines(), worker.resume
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.resume()


def configured(folder, *models):
    (folder / "config.yaml").write_text(yaml.safe_dump({"models": list(models)}))
    return f"--config={folder / 'config.yaml'}"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def swapping(tiny, other, reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swapping")
    save_adapter(folder / "adapter", reference)
    config = configured(
        folder,
        {"model": str(folder / "missing"), "served-model-name": "missing"},
        {"model": tiny, "served-model-name": ["a", "alias"], "lora-modules": [f"tuned={folder / 'adapter'}"]},
        {"model": other, "served_model_name": "b", "max-model-len": 64, "chat-template": "B{{ messages[0].content }}"},
    )
    with launch(config, *ROOM_FOR_ONE, "--max-model-len=512") as server, Client(server) as client:
        yield client


def test_each_model_has_its_own_names_and_options(swapping):
    entries = {entry["id"]: entry for entry in swapping.get("/v1/models").json()["data"]}
    lengths = {name: entry["max_model_len"] for name, entry in entries.items()}
    assert lengths == {"a": 512, "alias": 512, "tuned": 512, "b": 64, "missing": None}
    assert (entries["tuned"]["parent"], swapping.get("/v1/models/b").json()) == ("a", entries["b"])
    replies = [swapping.post("/v1/chat/completions", json=CHAT | {"model": name}).json() for name in ("b", None)]
    assert [(each["model"], each["prompt_text"][:3]) for each in replies] == [("b", "BHe"), ("a", "<s>")]


def test_a_model_answers_as_it_does_alone_after_each_return(swapping, server):
    alone = httpx.post(f"{server.url}/v1/completions", json=GREEDY).json()["choices"]
    tuned, tokens = swapping.answer("tuned"), swapping.metric("vllm:generation_tokens_total")
    assert alone != swapping.answer("b") != tuned != alone
    assert swapping.statuses() == dict.fromkeys(("a", "alias", "tuned"), "unloaded") | {
        "b": "loaded",
        "missing": "failed",
    }
    assert (swapping.answer("alias:latest"), swapping.answer("tuned")) == (alone, tuned)
    assert swapping.metric("vllm:generation_tokens_total") == {"a": tokens["a"] + 16, "b": tokens["b"] + 8}
    assert swapping.metric("outlast:model_loaded") == {"a": 1, "b": 0}
    assert swapping.metric("outlast:worker_restarts_total") == {"a": 0, "b": 0}


def test_a_grammar_works_on_each_new_worker(swapping):
    for name in "aba":
        [choice] = swapping.answer(name, structured_outputs={"choice": ["yes"]}, ignore_eos=False)
        assert choice["text"] == "yes"


@pytest.mark.linux
def test_unloading_leaves_no_worker_and_no_memory_file(swapping):
    def held():
        process = swapping.server.process
        links = (os.path.realpath(f"/proc/{process.pid}/fd/{fd}") for fd in os.listdir(f"/proc/{process.pid}/fd"))
        files = [link for link in links if "memfd:" in link or link.endswith(".safetensors")]
        return len(swapping.workers()), len(files), sum("memfd:" in each.path for each in process.memory_maps(False))

    swapping.answer("a")
    assert min(held()) > 0
    swapping.post("/api/generate", json={"model": "a", "keep_alive": 0}).raise_for_status()
    wait_until(lambda: swapping.statuses()["a"] == "unloaded")
    assert held() == (0, 0, 0)
    assert swapping.post("/tokenize", json={"model": "b", "prompt": "Hi"}).json()["max_model_len"] == 64
    assert (swapping.get("/health").status_code, held()) == (200, (0, 0, 0))


def test_an_open_request_keeps_its_model_and_later_ones_wait_their_turn(swapping):
    with swapping.frozen_stream("a") as (lines, resume), ThreadPoolExecutor() as pool:
        loads = swapping.metric("outlast:model_loads_total")
        first = pool.submit(swapping.answer, "b")
        wait_until(lambda: swapping.metric("outlast:requests_waiting_for_model") == {"a": 0, "b": 1})
        second = pool.submit(swapping.answer, "a")
        wait_until(lambda: swapping.metric("outlast:requests_waiting_for_model") == {"a": 1, "b": 1})
        assert (swapping.statuses()["a"], swapping.get("/load").json()) == ("loaded", {"server_load": 3})
        resume()
        *chunks, done = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
        streamed = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
        assert (streamed, done) == (second.result()[0]["text"], "[DONE]")
        assert first.result() != second.result()
    assert swapping.metric("outlast:model_loads_total") == {name: count + 1 for name, count in loads.items()}


def test_a_client_that_leaves_gives_up_its_place_and_its_hold(swapping):
    with swapping.frozen_stream("a"):
        with pytest.raises(httpx.ReadTimeout):
            swapping.post("/v1/completions", json=GREEDY | {"model": "b"}, timeout=0.2)
        wait_until(lambda: swapping.metric("outlast:requests_waiting_for_model")["b"] == 0)
    assert swapping.answer("b")


def test_only_listed_models_can_be_loaded(swapping, other):
    for name in (other, "HuggingFaceTB/SmolLM2-135M-Instruct", "a:v2"):
        refusal = swapping.complete(name)
        assert (refusal.status_code, refusal.json()["message"].endswith("has `a` and `b`.")) == (404, True)
    refusal = swapping.complete("missing")
    assert (refusal.status_code, "check the path" in refusal.json()["message"]) == (503, True)
    assert [swapping.get(f"/ready?model={name}").status_code for name in ("b", "missing", "c")] == [200, 503, 404]


def test_a_job_that_only_the_failed_model_might_do_gets_its_cause(swapping):
    refusal = swapping.post("/v1/embeddings", json={"input": "A"})
    assert (refusal.status_code, "check the path" in refusal.json()["message"]) == (503, True)
    assert swapping.post("/v1/embeddings", json={"input": "A", "model": "a"}).status_code == 400


def test_no_embedder_stands_in_for_an_earlier_one_that_failed(tiny, tmp_path):
    with launch(configured(tmp_path, str(tmp_path), {"model": tiny, "runner": "pooling"})) as server:
        nameless, named = (
            Client(server).post("/v1/embeddings", json={"input": "A", "model": each}) for each in (None, tiny)
        )
    assert (nameless.status_code, "Name a model" in nameless.text, named.status_code) == (503, True, 200)


def test_a_batch_and_a_background_response_take_turns_at_the_models(swapping):
    names = ["a", "b"] * 2
    with openai.OpenAI(base_url=f"{swapping.server.url}/v1", api_key="-") as client:
        rows = lines_of("/v1/completions", [GREEDY | {"model": name} for name in names])
        batch = start_batch(client, "/v1/completions", rows)
        response = client.responses.create(model=names[0], input="A", max_output_tokens=3, background=True)
        assert finished(client.responses.retrieve, response.id).usage.output_tokens
        answers = rows_in(client, finished(client.batches.retrieve, batch.id).output_file_id)
    assert [row["response"]["body"]["choices"] for row in answers] == [swapping.answer(name) for name in names[:2]] * 2


def test_a_wait_is_bounded_and_a_failed_load_or_a_shutdown_is_reported(tiny, other, tmp_path):
    shutil.copytree(other, tmp_path / "copy")
    gone = str(tmp_path / "copy")
    flags = [*ROOM_FOR_ONE, "--max-load-wait=1", "--shutdown-timeout=0"]
    with launch(tiny, gone, other, *flags) as server, Client(server) as client, ThreadPoolExecutor() as pool:
        with client.frozen_stream(tiny):
            refusal = client.complete(gone)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "in use for 1 s" in refusal.json()["message"]

        os.remove(f"{gone}/model.safetensors")
        refusal = client.complete(gone)
        assert (refusal.status_code, "model.safetensors" in refusal.json()["message"]) == (503, True)
        assert client.answer(tiny)
        assert client.complete(gone).json() == refusal.json()  # at once, and with nothing unloaded for it
        assert client.statuses() == {tiny: "loaded", gone: "failed", other: "unloaded"}
        assert client.get("/health").status_code == 200

        with client.frozen_stream(tiny) as (lines, _):
            waiting = pool.submit(client.complete, other)
            wait_until(lambda: client.metric("outlast:requests_waiting_for_model")[other])
            server.process.send_signal(signal.SIGTERM)
            assert (waiting.result().status_code, "shut down" in "".join(lines)) == (503, True)
        assert server.process.wait(30) == 0


def test_models_that_fit_with_smaller_caches_stay_loaded_and_fail_alone(tiny, other, tmp_path):
    with (
        (tmp_path / "log").open("wb") as log,
        launch(tiny, other, "--memory-budget-bytes=260M", log=log) as server,
        Client(server) as client,
    ):
        assert client.statuses() == {tiny: "loaded", other: "loaded"}
        assert 255 << 20 < sum(client.metric("outlast:model_memory_bytes").values()) <= 260 << 20
        expected, (first, second) = [client.answer(name) for name in (tiny, other)], client.workers()
        first.suspend()
        assert client.answer(other) == expected[1]
        first.kill()
        assert client.answer(tiny) == expected[0]
        assert (client.metric("outlast:worker_restarts_total"), second.is_running()) == ({tiny: 1, other: 0}, True)
    assert f"{tiny}: Worker {first.pid} is gone" in (tmp_path / "log").read_text()


@pytest.mark.exhaustive
def test_a_server_whose_loads_all_failed_becomes_ready_for_another_try(tiny, other, faults):
    with launch(tiny, other, *ROOM_FOR_ONE) as server, Client(server) as client:
        faults.add("raise", at="load", times=2)
        assert [client.complete(name).status_code for name in (other, tiny)] == [503, 503]
        assert client.get("/ready").status_code == 503
        wait_until(lambda: client.get("/ready").status_code == 200)
        assert client.answer(other)
        assert client.statuses() == {tiny: "failed", other: "loaded"}


def test_a_server_with_no_usable_model_does_not_start(tiny, tmp_path):
    status, log = jobs.run(tiny, tmp_path / "missing", "--memory-budget-bytes=1M", "--port=0", command="serve")
    assert status == 1
    assert all(cause in log for cause in ("before any KV cache", "check the path", "None of the models"))
