import shutil
from pathlib import Path

import pytest

from outlast import LLM
from tests.support.checkpoints import edit_config, reference_model, save_model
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
    reference, folder = reference_model(granite), shutil.copytree(granite, tmp_path / "model")
    edit_config(folder, model_type="mine")
    with pytest.raises(ValueError, match=r"'mine', which Outlast does not support.*model_family"):
        LLM(folder, model_impl="vllm")
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[outlast.families]\nmine = granite:Granite\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    assert divergence(folder, reference) < 1e-5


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
