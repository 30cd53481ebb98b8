"""Models from a stand-in for the Hugging Face Hub on loopback."""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, snapshot_download
from huggingface_hub.utils import _http

from benchmarks.launch import free_port
from outlast.frontend.hub.model_files import resolve_model
from outlast.frontend.hub.repository import Repository
from tests.support.web import serving

NAME, COMMIT = "org/model", "c0ffee" * 6 + "abcd"
UNUSED = ("pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model", "trainer_state.json")


class Hub:
    def __init__(self, files):
        self.files, self.fetched, self.commit = files, set(), COMMIT
        self.refusals = {}  # by a part of the path

    def answer(self, request):
        path = request.path.partition("?")[0]
        if refusal := next((refusal for part, refusal in self.refusals.items() if part in path), None):
            return *refusal, b""
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in self.files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT if COMMIT in path else self.commit}
            return 200, {}, json.dumps(info | {"siblings": [{"rfilename": name} for name in self.files]}).encode()
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        if name not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        self.fetched.add(name)
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(self.files[name]).hexdigest()}, self.files[name]


@pytest.fixture
def point_at(monkeypatch):
    """The library reads its environment once, on import."""

    def point(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        for module in (_http, file_download):  # between its retries
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None}))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return point


@pytest.fixture
def hub(tiny, point_at):
    hub = Hub({path.name: path.read_bytes() for path in Path(tiny).iterdir()})
    with serving(lambda request: hub.answer(request)) as url:
        point_at(url)
        yield hub


@pytest.fixture
def repository(tmp_path):
    return Repository(NAME, download_dir=str(tmp_path), token=False)


@pytest.fixture(params=["HF_HUB_OFFLINE is set", "cannot be reached", "answers 503"])
def cut_off(request, hub, point_at, monkeypatch):
    """Gives what an error should then say."""
    forget_sessions = getattr(_http, "reset_sessions", lambda: None)  # before 1.0, a session knows if it is offline

    def cut():
        if "OFFLINE" in request.param:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            forget_sessions()
        elif "503" in request.param:
            hub.refusals["/"] = 503, {}
        else:
            point_at(f"http://127.0.0.1:{free_port()}")
        return request.param

    yield cut
    forget_sessions()


def test_only_what_is_needed_is_fetched_and_then_no_hub_is(hub, repository, cut_off):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    needed = set(hub.files)
    hub.files |= dict.fromkeys(UNUSED, b"large")
    files = resolve_model(repository, {})
    assert hub.fetched == needed
    cut_off()
    assert resolve_model(repository, {}) == files


@pytest.mark.parametrize("has_configs", [False, True])
def test_what_is_not_in_the_cache_is_blamed_on_the_connection(repository, cut_off, has_configs):
    if has_configs:
        resolve_model(repository, {}, dummy=True)
    with pytest.raises(ValueError, match=f"download cache.*{cut_off()}"):
        resolve_model(repository, {})


def test_a_cache_that_another_program_filled_is_enough(hub, repository, cut_off):
    used = list(hub.files)
    hub.files["merges.txt"] = b"as in tokenizer.json"
    snapshot_download(NAME, cache_dir=repository.download_dir, allow_patterns=used, token=False)
    cut_off()
    assert resolve_model(repository, {}).source.tensors


def test_the_weights_are_of_the_configs_commit(hub, repository):
    answer = hub.answer

    def answer_and_move_on(request):
        hub.commit = "1" * 40 if hub.fetched else COMMIT
        return answer(request)

    hub.answer = answer_and_move_on
    files = resolve_model(repository, {})
    assert {Path(tensor.path).parent for tensor in files.source.tensors.values()} == {files.folder}


def test_a_mirror_whose_files_are_behind_its_record_of_the_branch(hub, repository):
    hub.commit, answer = "1" * 40, hub.answer
    hub.refusals[hub.commit] = 404, {}
    hub.answer = lambda request: answer(SimpleNamespace(path=request.path.replace("resolve/main", f"resolve/{COMMIT}")))
    assert resolve_model(repository, {}).folder.name == COMMIT


@pytest.mark.parametrize(
    ("where", "status", "headers", "cause"),
    [
        ("/", 401, {"X-Error-Code": "RepoNotFound"}, "no such model: check the spelling"),
        ("/", 404, {"X-Error-Code": "RepoNotFound"}, "no such model: check the spelling"),
        ("/", 404, {"X-Error-Code": "RevisionNotFound"}, "has no revision"),
        ("/", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "401.*Invalid cred.*HF_TOKEN"),
        ("/", 429, {}, "answers 429.*try again later"),
        ("/resolve/", 401, {"X-Error-Code": "GatedRepo"}, "is gated: accept its terms"),
        ("safetensors", 403, {"X-Error-Code": "GatedRepo"}, "is gated: accept its terms"),
        ("/resolve/", 403, {"X-Error-Message": "Enable gated repositories"}, "403.*Enable gated.*HF_TOKEN"),
        ("safetensors", 500, {}, "answers 500.*try again later"),
    ],
)
def test_a_refusal_is_explained(hub, repository, where, status, headers, cause):
    hub.refusals[where] = status, headers
    with pytest.raises(ValueError, match=cause):
        resolve_model(repository, {})


def test_a_model_without_safetensors(hub, repository):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        resolve_model(repository, {})


def test_a_download_that_is_cut_short_can_be_tried_again(hub, repository):
    answer = hub.answer

    def drop_the_weights(request):
        status, headers, body = answer(request)
        return status, headers | {"Content-Length": len(body)}, b"" if "safetensors" in request.path else body

    hub.answer = drop_the_weights
    with pytest.raises(ValueError, match=r"could not be fetched.*the network"):
        resolve_model(repository, {})
    hub.answer = answer
    assert resolve_model(repository, {}).source.tensors
