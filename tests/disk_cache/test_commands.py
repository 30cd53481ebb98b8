"""The caches on disk under real servers and batch jobs."""

import httpx
import pytest

from benchmarks.launch import launch
from tests.disk_cache.programs import count, prompt
from tests.server.models.test_several_models import ROOM_FOR_ONE, configured
from tests.support import PROSE, jobs, wait_until

pytestmark = pytest.mark.slow

DETAILS = "--enable-prompt-tokens-details"


def ask(server, key="none", **fields):
    """The choices with their logprobs, and the tokens that were cached."""
    body = {"prompt": prompt(1), "max_tokens": 4, "seed": 1, "logprobs": 2, "ignore_eos": True} | fields
    reply = httpx.post(f"{server.url}/v1/completions", json=body, headers={"x-api-key": key}, timeout=60).json()
    return reply["choices"], (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def test_a_key_finds_its_own_blocks_after_a_kill_wherever_it_is_listed(tiny, tmp_path):
    with launch(tiny, DETAILS, "--state-dir", tmp_path, "--api-key", "ann", "bob", "cat") as server:
        [(expected, _), *_] = [ask(server, key) for key in ("ann", "bob", "cat")]
        httpx.post(f"{server.url}/reset_prefix_cache", headers={"x-api-key": "cat"}).raise_for_status()
        wait_until(lambda: count(tmp_path, "blocks") == 3 * 18)
    with launch(tiny, DETAILS, "--state-dir", tmp_path, "--api-key", "eve", "ann", "cat") as server:
        assert [ask(server, key) for key in ("eve", "ann", "cat")] == [(expected, 0), (expected, 288), (expected, 0)]


@pytest.mark.exhaustive
def test_a_model_that_was_unloaded_comes_back_with_its_weights_and_prefixes(tiny, tmp_path):
    models = (
        {"model": tiny, "served-model-name": "a"},
        {"model": tiny, "served-model-name": "b", "quantization": "int8"},
    )
    flags = configured(tmp_path, *models), *ROOM_FOR_ONE, DETAILS, "--state-dir", tmp_path / "state"
    with (tmp_path / "log").open("wb") as log, launch(*flags, log=log) as server:
        (a, _), (b, _), *again = [ask(server, model=name) for name in "abab"]
    assert again == [(a, 288), (b, 288)]
    assert (tmp_path / "log").read_text().count("GiB from state_dir") == 2


@pytest.mark.exhaustive
def test_a_batch_job_uses_them_too(tiny, tmp_path):
    rows = jobs.write_rows(tmp_path / "in.jsonl", [{"prompt": PROSE[:600]}])
    flags = "--model", tiny, "--max-tokens=4", "--state-dir", tmp_path / "state"
    runs = [jobs.run("-i", rows, "-o", tmp_path / f"{name}.jsonl", *flags) for name in "ab"]
    assert [(status, "GiB from state_dir" in said) for status, said in runs] == [(0, False), (0, True)], runs
    assert jobs.read_rows(tmp_path / "a.jsonl") == jobs.read_rows(tmp_path / "b.jsonl")
    assert count(tmp_path / "state", "blocks")
