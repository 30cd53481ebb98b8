import json
import logging
import shutil

import pytest

from outlast import LLM, EngineArgs, InvalidInputError
from outlast.api.resolving import settings
from outlast.common.logs import warn_once
from tests.support.checkpoints import edit_config, edit_tensors, save_model


def resolved(tiny, **args):
    worker = settings.resolve(EngineArgs(tiny, **args)).worker
    return worker.max_draft_tokens, worker.draft and worker.draft.quantization


def test_every_spelling_of_vllm(tiny):
    assert resolved(tiny) == (32, None)
    assert resolved(tiny, draft_model=tiny) == (32, "int4")
    assert resolved(tiny, speculative_model=tiny, num_speculative_tokens=5) == (5, "int4")
    assert resolved(tiny, spec_model=tiny, spec_method="draft_model", spec_tokens=2) == (2, "int4")
    assert resolved(tiny, speculative_config={"model": tiny, "quantization": "int8"}) == (32, "int8")
    assert resolved(tiny, speculative_model="[ngram]", num_speculative_tokens=3) == (3, None)
    assert resolved(tiny, speculative_config={"method": "qwen3_next_mtp", "model": "itself"}) == (32, None)
    assert resolved(tiny, draft_model=tiny, speculation=False) == (0, None)
    assert resolved(tiny, backend="torch") == (0, None)
    assert resolved(tiny, backend="torch", speculation=True) == (32, None)
    assert resolved(tiny, backend="torch", speculative_config={"method": "ngram"}) == (32, None)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"method": "eagle3", "model": "nowhere"}, "eagle3 is ignored"),
        ({"model": "yuhuili/EAGLE-LLaMA3-Instruct-8B"}, "EAGLE-LLaMA3-Instruct-8B is ignored"),
        ({"model": "/models/eagle-head/"}, "eagle-head/ is ignored"),
        ({"model": "google/gemma-4-31B-it-assistant"}, "gemma-4-31B-it-assistant is ignored"),
        ({"method": "mtp", "model": "someone/heads"}, "someone/heads is ignored"),
        ({"method": "ngram", "prompt_lookup_max": 4}, "speculative_config.prompt_lookup_max is ignored"),
    ],
)
def test_what_only_tunes_vllm_is_logged(tiny, caplog, monkeypatch, config, named):
    warn_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("outlast"), "handlers", [caplog.handler])
    assert resolved(tiny, speculative_config=config) == (32, None)
    assert named in caplog.text


def test_a_config_key_that_is_not_read_stops_a_model_but_not_a_draft(tiny, tmp_path):
    edit_config(odd := shutil.copytree(tiny, tmp_path / "odd"), logit_scale=0.5)
    assert resolved(tiny, draft_model=odd) == (32, "int4")
    with pytest.raises(InvalidInputError, match="logit_scale"):
        resolved(odd)


def test_a_quantization_that_the_draft_does_not_get_is_logged(tiny, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("outlast"), "handlers", [caplog.handler])
    assert resolved(tiny, speculative_config={"model": tiny, "quantization": "awq"}) == (32, "int4")
    assert "speculative_config.quantization=awq is ignored" in caplog.text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"draft_model": "a", "speculative_config": {"model": "b"}}, "draft_model contradicts"),
        ({"speculative_config": {"method": "draft_model"}}, "no model"),
        ({"speculative_config": {"model": 7}}, "draft_model must be"),
        ({"speculative_config": "ngram"}, "must be a dict"),
        ({"num_speculative_tokens": -1}, "at least 0"),
        ({"draft_model": "/no/such/folder"}, "The draft model /no/such/folder cannot be used"),
    ],
)
def test_bad_options_are_refused(tiny, args, message):
    with pytest.raises(InvalidInputError, match=message):
        resolved(tiny, **args)


@pytest.mark.slow
def test_a_draft_with_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    save_model(tmp_path)
    tokenizer = json.loads((path := tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InvalidInputError, match=f"{tmp_path} has another vocabulary: its token .* is 'y'"):
        LLM(tiny, draft_model=tmp_path)


@pytest.mark.slow
def test_a_damaged_draft_is_named_as_the_draft(tiny, reference, tmp_path):
    edit_tensors(save_model(tmp_path), {"model.norm.weight": reference.model.norm.weight * float("nan")})
    with pytest.raises(InvalidInputError, match=r"The draft model cannot be used.*damaged"):
        LLM(tiny, draft_model=tmp_path)
