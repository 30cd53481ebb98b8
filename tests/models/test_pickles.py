"""Older checkpoints, in `pytorch_model.bin`."""

import argparse
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from outlast import LLM
from outlast.models.loading import pickle_layout
from outlast.models.loading.pickles import index_pickles
from outlast.models.loading.tensor_files import FLOAT_TYPES, TensorReader, check_tensor
from tests.models.test_families import save
from tests.support.checkpoints import reference_model
from tests.support.divergence import divergence

pytestmark = pytest.mark.slow
in_both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def pickled(path, value, is_zip=True):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip)
    return str(path)


@in_both_formats
def test_each_tensor_is_found_in_the_file_itself(tmp_path, is_zip):
    whole = torch.randn(40, 7)
    tensors = {
        "empty": torch.ones(0, 3),
        "whole": whole,
        "tied": whole,
        "view": whole[11:30],
        "parameter": torch.nn.Parameter(torch.randn(5, 3).half()),
        "odd": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(-1e4),
        "expanded": torch.arange(9).expand(1, -1),
        **{f"layer {at}": torch.randn(at + 1) for at in range(12)},
    }
    others = {"transposed": whole.T, "mask": torch.ones(3, dtype=torch.bool), "_extra_state": None}
    found = pickle_layout._answer([pickled(tmp_path / "a.bin", tensors | others, is_zip)])
    for name, tensor in tensors.items():
        assert TensorReader().floats(found[name]).tolist() == tensor.tolist(), name
    assert found["tied"] == found["whole"]
    with pytest.raises(ValueError, match=r"transposed is not contiguous.*save_pretrained"):
        check_tensor("transposed", found["transposed"], FLOAT_TYPES, (7, 40))


@in_both_formats
def test_what_is_no_plain_state_dict_gets_one_line(tmp_path, is_zip):
    cases = {
        "holds argparse.Namespace, which could run code": {"args": argparse.Namespace(), "a": torch.ones(1)},
        "is not a state dict": {"state_dict": {"a": torch.ones(1)}},
        "does not hold the plain values of a": {"a": torch.ones(3, device="meta")},
    }
    for message, value in cases.items():
        answer = pickle_layout._answer([pickled(tmp_path / "a.bin", value, is_zip)])
        assert message in answer
        assert "\n" not in answer


@in_both_formats
def test_a_file_that_is_cut_short_gets_one_line(tmp_path, is_zip):
    path = pickled(tmp_path / "a.bin", {"a": torch.ones(100), "b": torch.ones(200)}, is_zip)
    for size in [*range(os.path.getsize(path) - 1, 0, -37), 0]:
        os.truncate(path, size)
        answer = pickle_layout._answer([path])
        assert "is cut short or damaged" in answer, size
        assert "\n" not in answer
        assert "weights_only" not in answer


def test_a_protocol_that_weights_only_lacks_is_not_called_damage(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "a.bin", pickle_protocol=4)
    with pytest.warns(UserWarning, match="protocol 4"):
        assert "PyTorch can load safely" in pickle_layout._answer([str(tmp_path / "a.bin")])


def test_a_compressed_archive_is_refused(tmp_path):
    with (
        zipfile.ZipFile(pickled(tmp_path / "a.bin", {"a": torch.ones(100)})) as plain,
        zipfile.ZipFile(tmp_path / "b.bin", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))
    with pytest.raises(ValueError, match="has been compressed"):
        index_pickles([str(tmp_path / "b.bin")])


def test_without_pytorch_the_error_says_how_to_convert(tmp_path, monkeypatch):
    path = pickled(tmp_path / "a.bin", {"a": torch.ones(1)})
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(ValueError, match=r"pip install torch.*save_pretrained"):
        index_pickles([path])


def test_shards_with_old_buffers_match_transformers(tmp_path):
    model = reference_model(save(tmp_path, "gpt2"))
    Path(tmp_path, "model.safetensors").unlink()
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril().transpose(2, 3)
    buffers = {"transformer.h.0.attn.bias": mask, "transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}
    tensors = model.state_dict() | buffers
    files = {name: f"pytorch_model-0000{1 + ('.h.' in name)}-of-00002.bin" for name in tensors}
    for file, is_zip in zip(sorted(set(files.values())), (True, False), strict=True):
        pickled(tmp_path / file, {name: tensors[name] for name in tensors if files[name] == file}, is_zip)
    Path(tmp_path, "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    before = sorted(tmp_path.iterdir())
    assert divergence(tmp_path, model) < 2e-5
    assert sorted(tmp_path.iterdir()) == before


def test_the_engine_does_not_import_torch_for_them(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from outlast.models.loading.pickles import index_pickles;"
        "print(*index_pickles(sys.argv[1:]))"
    )
    path = pickled(tmp_path / "a.bin", {"a": torch.ones(1)})
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "a\n"


def test_a_git_lfs_pointer_is_named(tmp_path):
    Path(save(tmp_path, "gpt2"), "model.safetensors").unlink()
    Path(tmp_path, "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a Git LFS pointer"):
        LLM(tmp_path)
