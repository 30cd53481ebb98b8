"""What HTTP clients see of dead workers, full queues and each other's leaving."""

import contextlib
import json
import socket

import httpx
import pytest

from benchmarks.launch import launch
from tests.support import wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "A", "max_tokens": 2000, "ignore_eos": True}


def post_without_reading(server, body, headers=""):
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    )
    connection.sendall(f"{head}\r\n{headers}\r\n".encode() + content)
    return connection


def open_requests(server):
    metrics = server.metrics()
    return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]


def test_a_stream_gets_comments_and_health_stays_up_while_a_worker_is_replaced(tiny, faults):
    body = {"prompt": "A", "max_tokens": 40, "ignore_eos": True, "seed": 1}
    with launch(tiny, "--stall-timeout=3") as server, httpx.Client(base_url=server.url, timeout=30) as client:
        expected = client.post("/v1/completions", json=body).json()["choices"][0]["text"]
        faults.add("SIGSTOP", position=20)
        text, health = "", []
        with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            for line in reply.iter_lines():
                if line.startswith(":"):
                    health.append(client.get("/health").status_code)
                elif line.startswith("data: {"):
                    text += json.loads(line[6:])["choices"][0]["text"]
        assert (text, set(health)) == (expected, {200})
        assert 'cause="stopped",engine="0",model_name="' + tiny + '"} 1.0' in client.get("/metrics").text


def test_probes_fail_while_no_worker_can_start_and_heal_afterwards(tiny, faults):
    with launch(tiny) as server, httpx.Client(base_url=server.url, timeout=30) as client:
        faults.add("no memory", at="start", times=1000)
        faults.add("SIGKILL", position=5)
        replies = [client.post("/v1/completions", json=ENDLESS), client.get("/health"), client.get("/v1/models")]
        replies.append(client.post("/v1/completions", json=ENDLESS | {"stream": True}))
        assert [(reply.status_code, "planted shortage" in reply.text) for reply in replies] == [(503, True)] * 4
        faults.clear()
        wait_until(lambda: client.get("/health").status_code == 200)
        assert client.post("/v1/completions", json={"prompt": "A"}).status_code == 200


def test_limits_refuse_at_once_and_a_disconnect_frees_everything(tiny, faults):
    faults.add("dawdle", times=10**6)
    with launch(tiny, "--max-num-seqs=2", "--max-waiting-requests=2", "--max-waiting-bytes=10k") as server:

        def attempt(**fields):
            reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "A", "max_tokens": 1} | fields)
            return reply.status_code, reply.headers.get("Retry-After")

        with post_without_reading(server, ENDLESS | {"padding": "x" * 6000}, "Connection: Upgrade\r\nUpgrade: h2c\r\n"):
            wait_until(lambda: open_requests(server) == 1)
            assert (attempt(), attempt(padding="x" * 6000)) == ((200, None), (503, "1"))
        wait_until(lambda: open_requests(server) == 0)

        with contextlib.ExitStack() as connections:
            for count, stream in enumerate([False, True, False, True], 1):  # two run and two wait
                connections.enter_context(post_without_reading(server, ENDLESS | {"stream": stream}))
                wait_until(lambda count=count: open_requests(server) == count)
            assert attempt() == (503, "1")
            assert httpx.get(f"{server.url}/health").status_code == 200
        wait_until(lambda: open_requests(server) == 0)
        assert server.metrics()["vllm:generation_tokens_total"] < 2000
        assert attempt(padding="x" * 6000) == (200, None)
