"""Models from a stand-in for the Hugging Face Hub on loopback."""

import io
import json
import re
import signal
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from huggingface_hub import snapshot_download

from outlast.frontend.hub import transfer
from outlast.frontend.hub.model_files import resolve_model
from tests.support.hub import COMMIT, NAME

UNUSED = ("pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model", "trainer_state.json")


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


def test_a_model_without_weights(hub, repository):
    hub.files["tf_model.h5"] = hub.files.pop("model.safetensors")
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        resolve_model(repository, {})


@pytest.mark.slow
@pytest.mark.parametrize("cut_off", ["HF_HUB_OFFLINE is set"], indirect=True)
@pytest.mark.parametrize(
    "file", ["pytorch_model.bin", pytest.param("pytorch_model-00001-of-00001.bin", marks=pytest.mark.exhaustive)]
)
def test_pickles_are_fetched_if_there_are_no_safetensors(hub, repository, tmp_path, cut_off, file):
    tensors = safetensors.torch.load(hub.files.pop("model.safetensors"))
    torch.save(tensors, tmp_path / "saved")
    hub.files[file] = (tmp_path / "saved").read_bytes()
    if "-of-" in file:
        hub.files["pytorch_model.bin.index.json"] = json.dumps({"weight_map": dict.fromkeys(tensors, file)}).encode()
    files = resolve_model(repository, {})
    assert files.source.tensors.keys() == tensors.keys()
    cut_off()
    assert resolve_model(repository, {}) == files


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


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def test_a_terminal_gets_a_bar_with_each_files_name(hub, repository, monkeypatch):
    hub.files |= {name: name.encode() * 1000 for name in SHARDS}
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    repository.folder(SHARDS)
    bars = re.findall(r"[^\r\n]+\|[^\r\n]*", terminal.getvalue())
    assert {bar.partition(":")[0] for bar in bars} == {bar.partition(":")[0] for bar in bars if "100%" in bar}
    assert {bar.partition(":")[0][-len(SHARDS[0]) :] for bar in bars} == set(SHARDS)


def test_a_log_gets_plain_lines_and_none_for_cached_files(hub, repository, capfd, caplog, monkeypatch):
    hub.files |= {name: name.encode() * 1000 for name in SHARDS}
    monkeypatch.setattr(transfer, "_LOG_INTERVAL_S", 0)
    caplog.set_level("INFO", "outlast")
    repository.folder(), repository.folder(SHARDS)
    assert "\r" not in capfd.readouterr().err
    assert f"Downloading 2 files of {NAME}, 64.0kB." in caplog.text
    for name in SHARDS:
        assert f"{name}: downloaded in" in caplog.text
        assert (f"{name}: 32.0kB of 32.0kB, at" in caplog.text) == transfer._REPORTS_PROGRESS
    caplog.clear()
    repository.folder(SHARDS)
    assert "ownload" not in caplog.text


@pytest.mark.skipif(not transfer._REPORTS_PROGRESS, reason="this huggingface_hub cannot stop a transfer")
def test_ctrl_c_stops_both_kinds_of_transfer(hub, repository, monkeypatch):
    def download(_, name, tqdm_class, **options):
        bar = tqdm_class()
        if both_began.wait() == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert aborted.wait(30)
        with ThreadPoolExecutor() as xets_own:  # where an error would be printed as a traceback, and stop nothing
            xets_own.submit(bar.update).result()
        with pytest.raises(CancelledError):
            bar.update()
        ended.append(name)

    both_began, aborted, ended = threading.Barrier(2), threading.Event(), []
    hub.files |= dict.fromkeys(SHARDS, b"weights")
    monkeypatch.setattr(transfer, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.utils._xet.abort_xet_session", aborted.set, raising=False)
    with pytest.raises(KeyboardInterrupt):
        repository.folder(SHARDS)
    assert sorted(ended) == SHARDS


def test_a_files_name_cannot_reach_the_terminal_with_an_escape(hub, repository, caplog):
    hub.files[name := "\x1b[2J.gguf"] = b"weights"
    caplog.set_level("INFO", "outlast")
    repository.folder([name])
    assert name not in repository.listing().names
    assert not any("\x1b" in message for message in caplog.messages)
