"""Checks an installed Outlast, with nothing but its own dependencies: `python smoke.py [MODEL [FLAG ...]]`.

The server must answer, serve its page, follow a grammar, outlast its worker, and take the next worker with it.
"""

import json
import socket
import sys
import time

import httpx
import psutil

from outlast import _native

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = {"prompt": "Once upon a time", "max_tokens": 200, "ignore_eos": True, "seed": 1}


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def is_up(server, client):
    assert server.poll() is None, "the server has ended"
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_of(server):
    return next(child for child in server.children() if not is_gone(child) and "outlast.worker" in child.cmdline())


def complete(client, **body):
    return client.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]


def check(server, client, model):
    wait_until(lambda: is_up(server, client), 600)
    assert "<html" in client.get("/").text
    if model == MODEL:
        assert "Paris" in complete(client, prompt="The capital of France is", temperature=0)
    assert complete(client, prompt="A", structured_outputs={"regex": "yes|no"}) in ("yes", "no")

    expected, first = complete(client, **STORY), worker_of(server)
    with client.stream("POST", "/v1/completions", json=STORY | {"stream": True}) as reply:
        lines = reply.iter_lines()
        early = next(lines)
        first.kill()
        chunks = [json.loads(line.removeprefix("data: ")) for line in (early, *lines) if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    assert complete(client, **STORY) == expected

    second = worker_of(server)
    assert second != first
    server.kill()
    wait_until(lambda: is_gone(second), 30)


def main(model=MODEL, *flags):
    assert set(_native.instruction_sets()) > {"portable"}, "the build has no vector kernels"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "outlast", "serve", model, f"--port={port}", *flags]
    with psutil.Popen(command) as server, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
        try:
            check(server, client, model)
        finally:
            if server.poll() is None:
                server.kill()
    print("The installation works.")


if __name__ == "__main__":
    main(*sys.argv[1:])
