from pathlib import Path

import pytest

from outlast import LLM
from tests.support.checkpoints import save_model
from tests.support.divergence import divergence

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("granite"), "granite", head_dim=..., hidden_size=108, **MULTIPLIERS)


def test_by_a_relative_file(granite, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    assert divergence(granite, model_family="granite.py:Granite") < 1e-5


def test_by_the_entry_point_of_an_installed_package(granite, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"'granite', which Outlast does not support.*model_family"):
        LLM(granite, model_impl="vllm")
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[outlast.families]\ngranite = granite:Granite\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    assert divergence(granite) < 1e-5


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere:Mine", "cannot be imported.*nowhere"),
        ("json:JSONDecoder", "must subclass"),
        ("__main__:A", "main script"),
    ],
)
def test_a_family_that_cannot_work_is_refused(tiny, path, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, model_family=path)
