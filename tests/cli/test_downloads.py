"""`outlast pull`, `list` and `rm`, with a stand-in for the Hub and a cache of their own."""

import os
import shutil
from pathlib import Path

import pytest

from outlast.cli import main
from tests.support import converter, jobs
from tests.support.hub import NAME, Hub
from tests.support.web import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def pull(cache):
    def from_hub(files, *names):
        hub = Hub(files)
        with serving(hub.answer) as url:
            env = os.environ | {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(cache.with_name("home"))}
            status, said = jobs.run(*names, f"--download-dir={cache}", command="pull", env=env)
        return status, said, hub.fetched

    return from_hub


@pytest.fixture
def command(cache, capsys, monkeypatch):
    monkeypatch.setattr(main, "keep_torch_out", lambda: None)

    def first_words(*words):
        capsys.readouterr()
        main.main([*words, f"--download-dir={cache}"])
        return [tuple(line.split()[:2]) for line in capsys.readouterr().out.splitlines()[1:]]

    return first_words


def stored_bytes(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file() and not path.is_symlink())


def test_a_checkpoint_comes_without_its_other_formats_and_leaves_without_its_copy(tiny, pull, command, cache):
    needed = {path.name: path.read_bytes() for path in Path(tiny).iterdir()}
    status, said, fetched = pull(
        needed | dict.fromkeys(("pytorch_model.bin", "onnx/model.onnx", "README.md"), b"x"), NAME
    )
    assert (status, fetched) == (0, needed.keys()), said
    for copy in ("models--a--copy", "models--z--copy", "datasets--org--model"):  # each with the same commit
        shutil.copytree(cache / "models--org--model", cache / copy, symlinks=True)
    assert command("list") == [(name, "safetensors") for name in ("a/copy", NAME, "z/copy")]
    with pytest.raises(SystemExit, match="has no org/other"):
        command("rm", "a/copy", "org/other")
    command("rm", NAME)
    assert command("list") == [("a/copy", "safetensors"), ("z/copy", "safetensors")]
    assert [(cache / f"{kind}s--org--model").exists() for kind in ("model", "dataset")] == [False, True]


def test_gguf_files_come_and_go_by_their_tags(tiny, pull, command, cache, tmp_path):
    small, large = (Path(converter.convert(tiny, tmp_path / f"{tag}.gguf", tag)).read_bytes() for tag in ("F16", "F32"))
    files = {"m-F16.gguf": small, "m-BF16.gguf": small, "F32/m-F32.gguf": large, "m-Q2_K.gguf": b"x"}
    status, said, fetched = pull(files, f"{NAME}:F16", f"hf.co/{NAME}:f32", f"{NAME}/m-BF16.gguf")
    assert (status, fetched) == (0, files.keys() - {"m-Q2_K.gguf"}), said
    assert sorted(command("list")) == [(f"{NAME}:{tag}", "gguf") for tag in ("BF16", "F16", "F32")]
    before = stored_bytes(cache)
    command("rm", f"hf.co/{NAME}:f32", f"{NAME}:BF16")
    assert (command("list"), before - stored_bytes(cache)) == ([(f"{NAME}:F16", "gguf")], len(large))
    assert next(cache.rglob("m-F16.gguf")).read_bytes() == small
    command("rm", f"{NAME}:F16")
    assert not (cache / "models--org--model").exists()


def store(cache, repository, *names):
    """Writes a repository as another program would have downloaded it, and returns its snapshot."""
    root, commit = cache / f"models--{repository.replace('/', '--')}", 40 * "a"
    (snapshot := root / "snapshots" / commit).mkdir(parents=True)
    (root / "blobs").mkdir()
    for name in names:
        (root / "blobs" / name).write_text(name)
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    return snapshot


def test_only_what_is_named_is_deleted(command, cache, tmp_path):
    mixed = store(cache, "o/mixed", "m-Q4_0.gguf", "consolidated.pth")
    (own := tmp_path / "m-Q4_0.gguf").write_text("mine")
    (store(cache, "o/linked", "m-Q8_0.gguf") / own.name).symlink_to(own)
    store(cache, "o/vision", "m-Q4_0.gguf", "mmproj-F16.gguf")
    for name in ("o/Case", "o/case"):
        store(cache, name, "model.safetensors")
    command("rm", "o/mixed:Q4_0", "o/linked:Q4_0", "o/vision:Q4_0", "o/Case")
    assert command("list") == [("o/case", "safetensors"), ("o/linked:Q8_0", "gguf"), ("o/mixed", "other")]
    assert (own.read_text(), [path.read_text() for path in mixed.iterdir()]) == ("mine", ["consolidated.pth"])


def test_an_interrupted_download_can_be_deleted(command, cache):
    (store(cache, NAME).parents[1] / "blobs" / "0123.incomplete").write_text("part")
    assert command("list") == [(NAME, "other")]
    command("rm", NAME)
    assert stored_bytes(cache) == 0


def test_a_folder_is_never_deleted_and_a_missing_cache_is_empty(tiny, command):
    assert command("list") == []
    with pytest.raises(SystemExit, match="The download cache has no"):
        command("rm", tiny)
    assert Path(tiny, "config.json").exists()
