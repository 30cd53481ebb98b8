"""A job does not resume once the Python code that computes its answers has changed."""

import json
import shutil
from types import SimpleNamespace

import pytest

from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.fallback import tracing
from outlast.jobs.options import BatchOptions
from outlast.jobs.resume.identity import differences, identify
from tests.fallback.own_code import save_with_own_code
from tests.fallback.tiny import needs_transformers_5

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("whose", [pytest.param("model", marks=needs_transformers_5), "tokenizer", "family"])
def test_code_is_part_of_it(tiny, tmp_path, monkeypatch, whose):
    monkeypatch.setattr("outlast.frontend.hub.model_code.trace", tracing.trace)  # a subprocess would take seconds
    folder = save_with_own_code(tmp_path / "m") if whose == "model" else shutil.copytree(tiny, tmp_path / "m")
    code, config = folder / "more.py", folder / "tokenizer_config.json"
    args = EngineArgs(folder, trust_remote_code=True, model_family=f"{code}:Family" if whose == "family" else None)
    if whose == "tokenizer":
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoTokenizer": ["more.Own"] * 2}})
        )
    dataset = SimpleNamespace(path=folder / "config.json", format="jsonl", encoding=None, holds_requests=False)

    def identity(comment):
        code.write_text(f"from outlast.models import Family  # {comment}")
        return identify(dataset, BatchOptions(), args, settings.resolve(args))

    first, same, changed = map(identity, ("first", "first", "second"))
    assert differences(first, same, retrying=False) == []
    assert differences(first, changed, retrying=False) == ["the code has changed"]
    del first["code"]  # as an earlier release left it
    assert differences(first, changed, retrying=False) == []
