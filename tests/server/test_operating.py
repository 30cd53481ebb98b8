"""The server as its operator sets it up and watches it."""

import json
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme
from transformers import AutoTokenizer

from benchmarks.launch import launch
from outlast.server import page
from outlast.server.http.guards import OPEN_PATHS
from tests.support import wait_until

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "a secret question"}], "max_tokens": 1}


def test_metrics_count_what_was_served(server):
    wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 0)
    before = server.metrics()
    body = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True}
    for _ in range(2):
        httpx.post(f"{server.url}/v1/completions", json=body).raise_for_status()
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "prompt_tokens_cached_total": 32,
        "prompt_tokens_by_source_total": 80,
        "request_prefill_kv_computed_tokens_sum": 48,
        "request_max_num_generation_tokens_sum": 10,
        "request_params_max_tokens_sum": 10,
        "request_params_n_sum": 2,
        "iteration_tokens_total_sum": 48 + 10,
        "request_success_total": 2,
        "request_generation_tokens_sum": 10,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "time_per_output_token_seconds_count": 8,
        "kv_cache_usage_perc": 0,
        "gpu_cache_usage_perc": 0,
    }
    after = server.metrics()
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected
    assert 'model_name="tiny"' in httpx.get(f"{server.url}/metrics").text


def test_key_tls_cors_root_path_and_template(tiny, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    (tmp_path / "template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content[:1] }}")
    flags = ["--api-key", "one", "two", "--ssl-certfile", tmp_path / "server.pem", "--root-path", "/llm"]
    flags += ["--allowed-origins", '["https://app.example"]', "--chat-template", tmp_path / "template.jinja"]
    with (
        launch(tiny, *flags, "--trust-request-chat-template") as server,
        httpx.Client(base_url=server.url.replace("http", "https"), verify=context) as client,
    ):
        key = {"Authorization": "Bearer two"}
        spec = client.get("/openapi.json", headers=key).json()
        routes = [(method, path) for path, methods in spec["paths"].items() for method in methods]
        assert len(routes) > 10
        for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json"), ("post", "/unknown")]:
            for headers in ({}, {"Authorization": "Bearer tw"}, {"Authorization": b"Bearer \xff"}):
                for prefix in ("", "/llm"):
                    status = client.request(method, prefix + path, headers=headers).status_code
                    assert status == (200 if path in OPEN_PATHS else 401), (method, prefix + path)

        def prompt_tokens(**fields):
            return client.post("/llm/v1/chat/completions", json=CHAT | fields, headers=key).json()["usage"][
                "prompt_tokens"
            ]

        assert (prompt_tokens(), prompt_tokens(chat_template="xqx")) == (1, 3)
        for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert client.options("/v1/completions", headers=asking).status_code == status


def test_by_default_it_is_local_logs_no_prompt_and_ends_cleanly(tiny):
    command = [sys.executable, "-m", "outlast", "serve", tiny, "--port=0", "--enforce-eager"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        try:
            while "curl" not in log:
                log += process.stderr.readline() or pytest.fail(log)
            url = re.search(r"at (http://127\.0\.0\.1:\d+) \(this machine only", log)[1]
            httpx.post(f"{url}/v1/chat/completions", json=CHAT).raise_for_status()
            while "Avg generation throughput" not in log:
                log += process.stderr.readline() or pytest.fail(log)
        finally:
            process.terminate()
        printed, rest = process.communicate()
    assert (process.returncode, printed) == (0, "")
    assert "secret" not in log + rest
    assert log.count("enforce_eager is ignored") == 1


def test_an_open_page_stays_out_of_the_access_log(tiny, tmp_path):
    logged = ["/", "/metrics", "/page/missing.js"]
    file = next(path for path in page.PATHS if path != "/")
    with open(tmp_path / "log", "wb") as log, launch(tiny, "--root-path=/llm/", log=log) as server:
        for target in (file, f"/llm{file}", "/metrics?from=page", *logged):
            httpx.get(server.url + target)
    assert re.findall(r'"GET (\S+)', (tmp_path / "log").read_text()) == logged


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "outlast", "serve", "/no/model", f"--port={taken.getsockname()[1]}"]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("outlast serve: Cannot listen on 127.0.0.1")


JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Client {
    public static void main(String[] words) throws Exception {
        var client = HttpClient.newHttpClient();
        var request = HttpRequest.newBuilder(URI.create(words[0])).POST(HttpRequest.BodyPublishers.ofString(words[1]));
        for (int turn = 0; turn < 2; turn++)
            System.out.println(client.send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.mark.parametrize("client", ["curl", pytest.param("java", marks=pytest.mark.exhaustive)])
def test_a_client_that_offers_http2_is_served(server, client, tmp_path):
    if not shutil.which(client):
        pytest.skip(f"needs {client}")
    (tmp_path / "Client.java").write_text(JAVA_CLIENT)
    url, body = f"{server.url}/v1/chat/completions", json.dumps(CHAT)
    words = [tmp_path / "Client.java", url, body]
    if client == "curl":
        words = ["--http2", "--json", body, "--write-out", r"\n", url, url]
    replies = subprocess.run([client, *words], capture_output=True, check=True).stdout.splitlines()
    assert [json.loads(reply)["usage"]["completion_tokens"] for reply in replies] == [1, 1]


def test_ready_and_tokenizer_info(server, tiny):
    assert httpx.get(f"{server.url}/ready").status_code == 200
    reply, tokenizer = httpx.get(f"{server.url}/tokenizer_info"), AutoTokenizer.from_pretrained(tiny)
    assert (reply.json()["eos_token"], reply.json()["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
    assert str(tiny) not in reply.text


@pytest.mark.exhaustive
def test_a_lone_embedder_logs_a_request_that_works(tmp_path):
    with (tmp_path / "log").open("wb") as log, launch("sentence-transformers/all-MiniLM-L6-v2", log=log):
        line = wait_until(lambda: re.search(r"curl (.*)\n", (tmp_path / "log").read_text()))
        url, *_, body = shlex.split(line[1])
        assert len(httpx.post(url, json=json.loads(body), timeout=60).json()["data"][0]["embedding"]) == 384
