"""Qwen4 through llama.cpp's converter, against transformers on the checkpoint that was converted."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from outlast import EngineArgs, InvalidInputError
from outlast.api.resolving import settings
from tests.models import qwen4
from tests.models.gguf.test_text_families import assert_matches, types_in
from tests.support import converter
from tests.support.checkpoints import DELTA_NET, edit_config, reference_model
from tests.support.converter import fit_to_q8_0, rewrite
from tests.support.divergence import divergence

pytestmark = pytest.mark.slow

BLOCKS = qwen4.WIDE | {"hidden_size": 96, "ple_embed_dim": 512, "indexer_budget": 32}
BLOCKS |= {"dtype": torch.bfloat16}  # the converter would add 1 to a norm's weight in float16


@pytest.fixture(autouse=True)
def _ties(monkeypatch):
    qwen4.break_ties_in_order(monkeypatch)


def save(folder, **overrides):
    edit_config(qwen4.save(folder, "qwen4_exp_text", **BLOCKS | overrides), layer_types=DELTA_NET["layer_types"])
    return fit_to_q8_0(folder)


def convert(*args):
    """The converter loses the compression ratio if transformers renames the published layer types for it."""
    with mock.patch.object(AutoConfig, "from_pretrained", side_effect=ValueError):
        return converter.convert(*args)


@pytest.mark.parametrize(
    ("outtype", "overrides"),
    [
        ("Q8_0", {}),
        pytest.param(
            "BF16", {"ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": 96}, marks=pytest.mark.exhaustive
        ),
        pytest.param("F16", {"ple_layer_ids": []}, marks=pytest.mark.exhaustive),
    ],
)
def test_it_matches_transformers(tmp_path, outtype, overrides):
    path = convert(folder := save(tmp_path / "model", **overrides), tmp_path / "m.gguf", outtype)
    assert outtype in types_in(path).values()
    assert_matches(path, reference_model(folder))


@pytest.mark.exhaustive
def test_on_the_native_backend(tmp_path):
    path = convert(folder := save(tmp_path / "model", indexer_budget=2048), tmp_path / "m.gguf", "Q8_0")
    assert divergence(path, reference_model(folder)) < 5e-4


@pytest.mark.exhaustive
def test_what_a_config_cannot_say_is_refused_by_name(tmp_path):
    path = convert(save(tmp_path / "model"), tmp_path / "m.gguf")
    for key, value in (
        ("ple.layer_multipliers", [1, 3, 5]),
        ("ple.head_vocab_sizes", [307] * 16),
        ("ple.layers", [0, 2]),
        ("attention.compress_ratios", [0, 0, 0]),
    ):
        changed = rewrite(path, tmp_path / f"{key}.gguf", metadata={f"qwen4exp.{key}": value})
        with pytest.raises(InvalidInputError, match=key):
            settings.resolve(EngineArgs(changed))
