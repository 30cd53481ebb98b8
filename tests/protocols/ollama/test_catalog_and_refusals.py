from pathlib import Path

import httpx
import ollama
import pytest

pytestmark = pytest.mark.slow

ASK = {"messages": [{"role": "user", "content": "Hello"}]}


def test_tags_show_and_ps(tiny, reference, server):
    with ollama.Client(server.url) as client:
        listed, shown, [running] = client.list().models, client.show("alias:latest"), client.ps().models
        assert client.generate("tiny", keep_alive=0).done_reason == client.chat("tiny").done_reason == "load"
        assert client.ps().models[0].digest == running.digest == listed[0].digest != listed[1].digest
        with pytest.raises(ollama.ResponseError, match="does not support thinking"):
            client.generate("tiny", "Hi", think=True)
    size = sum(path.stat().st_size for path in Path(tiny).glob("*.safetensors"))
    assert [(each.model, each.size) for each in listed] == [("tiny:latest", size), ("alias:latest", size)]
    assert (running.name, running.context_length, running.size_vram) == ("tiny:latest", 2048, 0)
    assert (shown.details.family, shown.details.quantization_level) == ("llama", "BF16")
    assert shown.modelinfo["general.parameter_count"] == reference.num_parameters()
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert (shown.capabilities, "<|im_start|>" in shown.template) == (["completion", "tools"], True)


def test_names_with_tags_and_capabilities(client, http):
    assert [each.model for each in client.list().models] == ["m:latest", "m:big"]
    assert http.post("/api/show", json={"name": "m:big"}).json()["capabilities"] == [
        "completion",
        "tools",
        "thinking",
        "insert",
    ]
    assert all(part.isdigit() for part in http.get("/api/version").json()["version"].split("."))
    assert [http.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat", ASK | {"model": "m:small"}, 404, "model not found"),
        ("show", {"model": "other"}, 404, "This server has `m`"),
        ("generate", {"model": "other", "keep_alive": 0}, 404, "not found"),
        ("chat", [], 400, "must be a JSON object"),
        ("chat", {"messages": [{"content": "Hi"}]}, 400, "role"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [{"function": 1}]}]}, 400, "tool_calls"),
        ("chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, 400, "takes text only"),
        ("chat", ASK | {"keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", ASK | {"keep_alive": "5m3"}, 400, "keep_alive"),
        ("chat", ASK | {"format": "yaml"}, 400, "format"),
        ("chat", ASK | {"format": {"type": "nothing"}}, 400, "nothing"),
        ("chat", ASK | {"think": "hard"}, 400, "think"),
        ("chat", ASK | {"shift": True}, 400, "shift is not supported"),
        ("chat", ASK | {"top_logprobs": 21}, 400, "top_logprobs"),
        ("chat", ASK | {"options": {"mirostat": 2}}, 400, "mirostat is not supported"),
        ("chat", ASK | {"options": {"typical_p": 0.7}}, 400, "typical_p is not supported"),
        ("chat", ASK | {"options": {"temperature": -1}}, 400, "temperature"),
        ("chat", ASK | {"options": {"num_predict": "many"}}, 400, "num_predict"),
        ("generate", {"prompt": "Hi", "template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "S"}, 400, "system cannot be used with raw"),
        ("generate", {"prompt": "Hi", "suffix": "S", "context": [5]}, 400, "context cannot be used with suffix"),
        ("generate", {"prompt": "Hi", "context": [10**6]}, 400, "context must be token ids"),
        ("pull", {"model": "llama3.2"}, 400, "operator chooses"),
        ("create", {"model": "x", "from": "m"}, 400, "/api/create is not supported"),
        ("blobs/sha256:0", {}, 400, "is not supported"),
        ("unknown", {}, 404, "Not Found"),
    ],
)
def test_a_refusal_is_one_string_that_names_the_cause(http, path, body, status, cause):
    reply = http.post(f"/api/{path}", json=body)
    [(key, message)] = reply.json().items()
    assert (reply.status_code, key) == (status, "error")
    assert cause in message


def test_the_client_reports_that_it_cannot_manage_models(client):
    for call in (
        lambda: client.delete("m"),
        lambda: client.copy("m", "n"),
        lambda: list(client.push("m", stream=True)),
    ):
        with pytest.raises(ollama.ResponseError, match="is not supported"):
            call()


@pytest.mark.parametrize("route", ["GET tags", "GET ps", "GET version", "POST show", "POST generate", "POST pull"])
def test_the_key_and_the_origin_checks_cover_it(stage, server, route):
    method, path = route.replace(" ", " /api/").split()
    assert httpx.request(method, stage[0].url + path, content="{}").status_code == 401
    for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Host": "rebound.example"}):
        reply = httpx.request(method, server.url + path, content="{}", headers=headers | {"Content-Type": "text/plain"})
        assert (reply.status_code, "--allowed-" in reply.json()["error"]) == (403, True)
