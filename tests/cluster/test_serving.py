"""A server with two replicas, on a real Ray cluster that it starts on loopback."""

import functools
import ipaddress
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

from benchmarks.launch import launch
from outlast.cluster.connection import LOCAL_ENVIRONMENT, local_cluster
from tests.support import jobs, vision, wait_until
from tests.support.adapters import save_adapter
from tests.support.checkpoints import SHAPE, edit_tensors

pytestmark = pytest.mark.slow

FLAGS = ("--replicas=2", "--served-model-name=tiny", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log")
LONG = {"max_tokens": 150, "ignore_eos": True}
KINDS = [
    {"temperature": 0},
    {"seed": 1, "logprobs": 2},
    {"seed": 2, "n": 2, "presence_penalty": 1.0, "repetition_penalty": 1.2},
    {"seed": 3, "structured_outputs": {"regex": "[a-m]{300}[n-z]{300}"}, "ignore_eos": False},
    {"seed": 4, "echo": True, "logprobs": 1},
    {"seed": 5, "stop": ["never seen"], "min_tokens": 100, "ignore_eos": False},
]
BODIES = [LONG | kind | {"prompt": [10 + at] * 30} for at, kind in enumerate(KINDS * 2)]


def streamed(server, body):
    """Each choice's text and logprobs."""
    choices = {}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body | {"stream": True}, timeout=200) as reply:
        *events, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data"))
    assert last == "[DONE]"
    for choice in (choice for event in events for choice in json.loads(event)["choices"]):
        text, logprobs = choices.get(choice["index"], ("", []))
        choices[choice["index"]] = (
            text + choice["text"],
            logprobs + (choice["logprobs"] or {}).get("token_logprobs", []),
        )
    return choices


def while_streaming(cluster, faults, harm):
    faults.add("dawdle", times=10**6)
    before = cluster.metrics()["vllm:generation_tokens_total"]
    with ThreadPoolExecutor(len(BODIES)) as pool:
        answers = pool.map(lambda body: streamed(cluster, body), BODIES)
        wait_until(lambda: cluster.metrics()["vllm:generation_tokens_total"] > before + 10 * len(BODIES))
        harm()
        faults.clear()
        return list(answers)


def all_have_ended(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


@pytest.fixture(scope="module")
def expected(server):
    return [streamed(server, body) for body in BODIES]


@pytest.fixture
def cluster(tiny, faults):
    with launch(tiny, *FLAGS, start_new_session=True, log=None) as running:
        yield running


def unless_ended(read):
    try:
        return read()
    except psutil.NoSuchProcess:  # Ray starts helpers that end at once
        return []


def test_streams_outlive_a_replica(cluster, faults, expected):
    processes = [cluster.process, *cluster.process.children(recursive=True)]
    sockets = [each for process in processes for each in unless_ended(process.net_connections)]
    listening = {each.laddr.ip for each in sockets if not each.raddr}
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in listening), listening
    assert while_streaming(cluster, faults, cluster.replicas()[0].kill) == expected
    wait_until(lambda: cluster.metrics()["outlast:worker_restarts_total"] == 1)
    assert len(cluster.replicas()) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("harm", ["every replica", "a worker", "a frozen replica", "the controller"])
def test_streams_outlive(cluster, faults, expected, harm):
    def strike():
        replicas, processes = cluster.replicas(), cluster.process.children(recursive=True)
        controller = [each for each in processes if "ServeController" in "".join(unless_ended(each.cmdline))]
        victims = {"every replica": replicas, "a worker": replicas[0].children(), "the controller": controller}
        assert victims.get(harm, replicas)
        for victim in victims.get(harm, replicas[:1]):
            victim.send_signal(signal.SIGKILL if harm in victims else signal.SIGSTOP)

    assert while_streaming(cluster, faults, strike) == expected
    assert streamed(cluster, BODIES[0]) == expected[0]


@pytest.mark.exhaustive
def test_sigterm_to_the_group_lets_streams_finish_and_leaves_nothing(cluster, faults, expected):
    processes = cluster.process.children(recursive=True)
    assert while_streaming(cluster, faults, lambda: os.killpg(cluster.process.pid, signal.SIGTERM)) == expected
    assert cluster.process.wait(60) == 0
    wait_until(lambda: all_have_ended(processes))


@pytest.mark.exhaustive
def test_a_killed_server_leaves_nothing(cluster):
    processes = cluster.process.children(recursive=True)
    cluster.process.kill()
    wait_until(lambda: all_have_ended(processes))


@pytest.mark.exhaustive
def test_prefixes_return_to_their_replicas_and_bad_requests_fail_alone(cluster, faults):
    def ask(prompt, **fields):
        return httpx.post(f"{cluster.url}/v1/completions", json={"prompt": prompt, **fields}, timeout=200)

    documents = [[10 + at] * 400 for at in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, documents))
    cached = [ask([*each, 7]).json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in documents]
    assert min(cached) >= 384

    faults.add("segfault", token=450, times=100)
    assert (ask([450]).status_code, ask("A", structured_outputs={"regex": "("}).status_code) == (500, 400)
    faults.add("dawdle", times=10**6)
    endless = {"prompt": "A", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{cluster.url}/v1/completions", json=endless, timeout=60) as reply:
        lines = reply.iter_lines()
        next(lines)
        wait_until(lambda: cluster.metrics()["vllm:num_requests_running"] == 1)
        steps = faults.fired
    wait_until(lambda: cluster.metrics()["vllm:num_requests_running"] == 0)
    assert faults.fired < steps + 1000


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--ray-address=auto"], "needs --replicas"), (["--replicas=1", "--kv-cache-memory-bytes=1"], "cache")],
)
def test_a_start_that_cannot_work_names_its_cause(tiny, flags, cause):
    status, said = jobs.run(tiny, "--port=0", *flags, command="serve")
    assert (status > 0, cause in said.splitlines()[-1], "Traceback" in said) == (True, True, False), said


@pytest.mark.exhaustive
def test_an_adapter_and_an_image_reach_a_replica(tiny_qwen_vl, tmp_path):
    save_adapter(tmp_path, vision.vision_reference(tiny_qwen_vl), target_modules=["q_proj"])
    image = {"type": "image_url", "image_url": {"url": vision.data_url(vision.saved(vision.noise(64, 64)))}}
    body, answers = {"messages": [{"role": "user", "content": [image]}], "seed": 1, "max_tokens": 20}, []
    for flags in ([], ["--replicas=1"]):
        with launch(tiny_qwen_vl, "--served-model-name=base", f"--lora-modules=own={tmp_path}", *flags) as running:
            ask = functools.partial(httpx.post, f"{running.url}/v1/chat/completions", timeout=60)
            answers.append([ask(json=body | {"model": name}).json()["choices"] for name in ("base", "own")])
    assert answers[0] == answers[1] != answers[1][::-1]


@pytest.mark.exhaustive
def test_a_cluster_that_is_running_already(tiny, expected, monkeypatch):
    for name, value in (LOCAL_ENVIRONMENT | {"RAY_AUTH_TOKEN": "token"}).items():
        monkeypatch.setenv(name, value)
    with local_cluster(2) as address:
        status, said = jobs.run(tiny, "--port=0", "--replicas=3", f"--ray-address={address}", command="serve")
        assert (status > 0, "the cluster has 2 cores" in said) == (True, True), said
        for _ in range(2):  # the first gives the cores back
            with launch(tiny, *FLAGS, f"--ray-address={address}") as guest:
                assert streamed(guest, BODIES[1]) == expected[1]
                guest.process.terminate()
                assert guest.process.wait(60) == 0


@pytest.mark.exhaustive
def test_a_new_replica_with_other_weights_says_so(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with launch(str(folder), *FLAGS, start_new_session=True, log=None) as cluster:
        edit_tensors(folder, {"model.norm.weight": torch.ones(SHAPE["hidden_size"], dtype=torch.bfloat16)})
        for replica in cluster.replicas():
            replica.kill()
        reply = httpx.post(f"{cluster.url}/v1/completions", json={"prompt": "A"}, timeout=200)
    assert (reply.status_code, "weights have changed" in reply.text) == (500, True)


@pytest.mark.exhaustive
def test_an_embedder_on_replicas():
    name, body = "sentence-transformers/all-MiniLM-L6-v2", {"input": ["One", "And another one"] * 4}
    replies = []
    for flags in ([], ["--replicas=2"]):
        with launch(name, *flags, start_new_session=True) as server:
            replies.append(httpx.post(f"{server.url}/v1/embeddings", json=body, timeout=200).json()["data"])
            server.process.terminate()
            assert server.process.wait(60) == 0
    assert replies[0] == replies[1]
