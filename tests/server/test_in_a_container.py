"""The server as an orchestrator runs and ends it."""

import json
import os
import signal
import subprocess

import httpx
import pytest

from benchmarks.launch import launch
from tests.support import jobs, wait_until

pytestmark = pytest.mark.slow

STREAM = {"prompt": "A", "max_tokens": 2000, "ignore_eos": True, "seed": 1, "stream": True}
INJECTED = {
    f"{service}_{name}": value
    for service in ("VLLM", "OUTLAST")
    for name, value in {"PORT": "tcp://10.0.0.7:8000", "SERVICE_HOST": "10.0.0.7", "SERVICE_PORT": "8000"}.items()
}
# New namespaces, in which every mount is read-only, /dev/shm has one page, and the uid has no name.
CONFINE = """
for mount in $(findmnt --list --noheadings --output TARGET); do mount -o remount,bind,ro "$mount" 2>/dev/null; done
mount -t tmpfs -o size=4k none /dev/shm && mount -t proc proc /proc && ! touch /tmp/written 2>/dev/null &&
exec unshare --map-user=54321 --map-group=54321 taskset --cpu-list "$0" "$@"
"""


def events(lines):
    return [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]


def text_of(chunks):
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


@pytest.mark.linux
def test_as_pid_1_of_a_nameless_user_on_a_read_only_root(tiny, tmp_path):
    cpu = str(min(os.sched_getaffinity(0)))
    confined = ("unshare", "--map-root-user", "--mount", "--pid", "--kill-child", "sh", "-c", CONFINE, cpu)
    if subprocess.run([*confined, "true"]).returncode:
        pytest.skip("this system allows no user namespaces")
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", **INJECTED}
    with (tmp_path / "log").open("wb") as log, launch(tiny, under=confined, env=environment, log=log) as server:
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "A"}).status_code == 200
        first, worker = server.process.children(recursive=True)
        sockets = [each for process in (first, worker) for each in process.net_connections("all")]
        assert {each.laddr for each in sockets if each.laddr} == {("127.0.0.1", httpx.URL(server.url).port)}
        first.terminate()
        assert server.process.wait(60) == 0
    assert "threads: 1;" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("target", ["process", "group", "every process"])
def test_sigterm_turns_readiness_off_and_lets_a_stream_finish(tiny, faults, target):
    with launch(tiny, start_new_session=True) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        expected = client.post("/v1/completions", json=STREAM | {"stream": False}).json()["choices"][0]["text"]
        faults.add("dawdle", times=10**6)
        with client.stream("POST", "/v1/completions", json=STREAM) as reply:
            lines = reply.iter_lines()
            early = [next(lines)]
            if target == "every process":  # as systemd does
                server.worker().terminate()
            (os.kill if target == "process" else os.killpg)(server.process.pid, signal.SIGTERM)
            wait_until(lambda: client.get("/health").status_code == 503)
            late = client.post("/v1/completions", json={"prompt": "A"})
            assert (late.status_code, late.headers["Retry-After"], client.get("/live").status_code) == (503, "1", 200)
            faults.clear()
            *chunks, last = events([*early, *lines])
        assert (text_of(chunks), last, server.process.wait(60)) == (expected, "[DONE]", 0)


def test_a_stream_that_outlasts_the_grace_period_ends_with_an_error(tiny, faults):
    with launch(tiny, "--shutdown-timeout=0.5") as server:
        faults.add("hang", position=5)
        with httpx.stream("POST", f"{server.url}/v1/completions", json=STREAM, timeout=60) as reply:
            wait_until(lambda: faults.fired)
            worker = server.worker()
            server.process.terminate()
            *_, error, last = events(reply.iter_lines())
        assert "shut down" in json.loads(error)["error"]["message"]
        assert (last, server.process.wait(60), worker.is_running()) == ("[DONE]", 0, False)


def test_sigterm_while_the_model_loads_exits_with_0(tiny, faults):
    faults.add("hang", at="load")
    with jobs.start(tiny, "--port=0", command="serve") as process:
        wait_until(lambda: faults.fired)
        process.terminate()
        assert ("Traceback" in process.communicate()[1], process.returncode) == (False, 0)
