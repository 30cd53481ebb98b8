"""Who may use a server, and what one API key can learn of another. Every name here is only a header's value."""

import contextlib
import json
import shutil
import socket
import subprocess

import httpx
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from benchmarks.launch import free_port, launch
from outlast.cli.main import main
from outlast.server.http.cross_site import RefuseOtherSites
from outlast.server.options import ServerOptions
from tests.support import wait_until

pytestmark = pytest.mark.slow

BODY = json.dumps({"prompt": "a", "max_tokens": 1})
BROWSER = {"Connection": "keep-alive"}
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


def post(url, headers):
    return httpx.post(f"{url}/v1/completions", content=BODY, headers=headers)


def as_key(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(tiny):
    flags = ["--api-key", "one", "two", "--enable-prompt-tokens-details", "--max-num-queued-reqs=2"]
    with launch(tiny, *flags, "--enable-request-id-headers", "--no-trust-request-mm-kwargs") as shared:
        yield shared


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "https://other.example", "Content-Type": "application/json"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://other.example:8000", "Host": "other.example:8000", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "other.example", "X-Forwarded-For": "127.0.0.1", "X-Outlast-Page": "1"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
        ({"Origin": "http://[::1]:9", "Host": "[::1]:9"}, 200),
        ({"Origin": "chrome-extension://abcdef"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({}, 200),
    ],
)
def test_other_sites_are_refused(server, headers, status):
    assert post(server.url, BROWSER | headers).status_code == status


@pytest.mark.parametrize("path", ["/", "/health", "/metrics", "/v1/models"])
def test_a_foreign_host_is_told_the_way_in(server, path):
    reply = httpx.get(server.url + path, headers={"Host": "other.example"})
    assert (reply.status_code, "--allowed-hosts" in reply.text) == (403, True)


@pytest.mark.parametrize(
    ("interface", "allowed", "status"),
    [("10.0.0.7", None, 200), ("10.0.0.7", ["llm.example"], 403), ("::ffff:127.0.0.1", None, 403), ("::1", ["*"], 200)],
)
def test_a_server_on_every_interface_goes_by_the_one_that_was_reached(interface, allowed, status):
    guard = RefuseOtherSites(Response(), ServerOptions(host="0.0.0.0", allowed_hosts=allowed))

    async def reached(scope, receive, send):
        await guard(scope | {"server": (interface, 8000)}, receive, send)

    client = TestClient(reached)
    assert client.get("/", headers={"Host": "demo-outlast.default.svc"}).status_code == status
    assert client.post("/", headers={"Origin": "https://other.example"}).status_code == 403


def test_the_operator_names_hosts_and_origins(tiny):
    with launch(tiny, "--allowed-origins", '["https://other.example"]', "--allowed-hosts", "llm.example") as server:
        reply = post(server.url, {"Origin": "https://other.example"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "https://other.example")
        assert post(server.url, {"Origin": "https://third.example"}).status_code == 403
        proxy = {"Via": "1.1 proxy", "Connection": "close"}
        hosts = ("llm.example:443", "other.example", "10.0.0.7:8000", "third.example")
        assert [post(server.url, proxy | {"Host": host}).status_code for host in hosts] == [200, 200, 200, 403]


@pytest.mark.skipif(not NGINX, reason="needs nginx")
def test_behind_nginx(server, tmp_path):
    forwarding = "proxy_set_header X-Forwarded-For $remote_addr; proxy_http_version 1.1;"
    setups = {
        "bare": "",
        "host": "proxy_set_header Host $host;",
        "usual": f"proxy_set_header Host $http_host; {forwarding}",
        "pooled": f'proxy_set_header Host $host; proxy_set_header Connection ""; {forwarding}',
    }
    port = free_port()
    places = "".join(f"location /{name}/ {{ proxy_pass {server.url}/; {lines} }}" for name, lines in setups.items())
    folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; error_log stderr; events {} "
        f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {places} }} }}"
    )
    site = BROWSER | {"Host": f"llm.example:{port}"}
    own = site | {"Origin": f"http://llm.example:{port}"}
    with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf"]) as nginx:
        try:
            wait_until((tmp_path / "pid").exists)
            for name in setups:
                url = f"http://127.0.0.1:{port}/{name}"
                assert httpx.get(f"{url}/", headers=site).status_code == 200, name
                callers = (site, own | {"X-Outlast-Page": "1"}, own, site | {"Origin": "https://other.example"})
                statuses = [post(url, headers).status_code for headers in callers]
                assert statuses == [200, 200, 403 if name == "bare" else 200, 403], name
        finally:
            nginx.terminate()


@pytest.mark.parametrize(
    ("words", "config", "cause"),
    [
        (["--api-key", ""], "", "--api-key: is empty"),
        (["--api-key="], "", "--api-key: is empty"),
        (["--api-key", "one", " "], "", "--api-key: is empty"),
        *(([], f"api-key: {value}", "--api-key: is empty") for value in ("", "''", "[]", "[one, null]")),
        ([], "ssl_certfile:", "--ssl-certfile: is empty"),
        (["--host="], "", "--host: is empty"),
        (["--allowed-media-domains", ""], "", "--allowed-media-domains: is empty"),
        (["--ssl-keyfile=key.pem"], "", "needs ssl_certfile"),
        (["--ssl-cert-reqs=2"], "", "needs ssl_certfile"),
        (["--config="], "", "cannot be read"),
        ([], "", "VLLM_API_KEY is empty"),
    ],
)
def test_an_empty_guard_refuses_to_start(words, config, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "")
    monkeypatch.setattr("outlast.cli.main.keep_torch_out", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(SystemExit) as ending:
        main(["serve", "/no/model", "--port=0", f"--config={tmp_path / 'c.yaml'}", *words])
    assert cause in capsys.readouterr().err + str(ending.value)


def test_each_key_has_its_own_prefix_cache_and_resets_only_that(keyed):
    def cached(key):
        body = {"prompt": [7] * 40, "max_tokens": 1}
        usage = httpx.post(f"{keyed.url}/v1/completions", json=body, headers=as_key(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("one", "one", "two", "two")] == [0, 32, 0, 32]
    assert httpx.post(f"{keyed.url}/reset_prefix_cache").status_code == 401
    assert httpx.post(f"{keyed.url}/reset_prefix_cache", headers=as_key("two")).json() == {"success": True}
    assert [cached(key) for key in ("one", "two", "two")] == [32, 0, 32]


def test_one_key_cannot_fill_the_server_for_another(keyed):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer one\r\nContent-Length: 9\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(keyed.url).port))).sendall(head)
        wait_until(lambda: post(keyed.url, as_key("one")).status_code == 503)
        assert post(keyed.url, as_key("two")).status_code == 200
    assert keyed.metrics()["vllm:admission_rejections_total"] == 1


def test_a_key_opens_any_host(keyed):
    assert post(keyed.url, as_key("two") | {"Host": "llm.example"}).status_code == 200
    assert httpx.get(f"{keyed.url}/metrics", headers={"Host": "llm.example"}).status_code == 403


def test_request_ids_come_back(keyed):
    reply = post(keyed.url, as_key("two"))
    assert reply.json()["id"] == f"cmpl-{reply.headers['x-request-id']}"
    assert post(keyed.url, {"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"


def test_image_options_can_be_kept_from_requests(keyed):
    body = {"messages": [{"role": "user", "content": "a"}], "mm_processor_kwargs": {"max_pixels": 9}}
    assert "--no-trust" in httpx.post(f"{keyed.url}/v1/chat/completions", json=body, headers=as_key("two")).text
