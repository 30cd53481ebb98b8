"""From a name to a model's GGUF files: in a folder, on a stand-in for the Hub, and in Ollama's store."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from outlast.api.args import EngineArgs
from outlast.api.resolving import settings
from outlast.frontend.hub import gguf_names, previews
from outlast.frontend.hub.model_files import find_tokenizer, resolve_model
from outlast.frontend.hub.repository import Repository
from tests.support import checkpoints, converter, vision
from tests.support.hub import COMMIT, NAME

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """The contents of a text model, of its parts, and of a vision model with its mmproj."""
    folder = tmp_path_factory.mktemp("made")
    converter.convert(tiny, folder / "text.gguf")
    converter.convert(tiny, folder / "part.gguf", split_max_tensors=8)
    seeing = Path(vision.save_vision_model(tmp_path_factory.mktemp("seeing"), "idefics3"))
    processor = vision.FAMILIES["idefics3"][1] | dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)
    (seeing / "preprocessor_config.json").write_text(json.dumps(processor))
    text = json.loads((seeing / "config.json").read_text())["text_config"]
    checkpoints.edit_config(seeing, text_config=text | {"architectures": ["VLlama3ForCausalLM"]})  # as in SmolVLM
    converter.convert(seeing, folder / "vision.gguf")
    converter.convert(seeing, folder / "mmproj.gguf", mmproj=True)
    converter.rewrite(folder / "mmproj.gguf", folder / "narrow.gguf", tensors={"mm.model.fc.weight": np.ones((7, 216))})
    converter.rewrite(folder / "mmproj.gguf", folder / "foreign.gguf", metadata={"general.name": "Another"})
    return {path.stem: path.read_bytes() for path in folder.iterdir()}


def parts(made, prefix):
    return {f"{prefix}{name[4:]}.gguf": data for name, data in sorted(made.items()) if name.startswith("part")}


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def used(model, **options):
    repository = model if isinstance(model, Repository) else Repository(str(model))
    return [Path(path).name for path in resolve_model(repository, {}, **options).source.versions]


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("Meta-Llama-3.1-8B-Instruct-Q4_K_M.gguf", "Q4_K_M"),
        ("llama-2-7b-chat.Q5_0.gguf", "Q5_0"),
        ("qwen2.5-7b-instruct-fp16-00001-of-00004.gguf", "FP16"),
        ("UD-Q4_K_XL/Qwen3-235B-A22B-UD-Q4_K_XL-00001-of-00003.gguf", "UD-Q4_K_XL"),
        ("Q8_0/model.gguf", "Q8_0"),
        ("QwQ-32B.i1-IQ2_XXS.gguf", "IQ2_XXS"),
        ("gemma-3-4b-it-qat-q4_0.gguf", "Q4_0"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("Qwen3-8B.gguf", ""),
    ],
)
def test_the_tag_in_a_published_name(name, tag):
    assert gguf_names.tag_of(name) == tag


def test_a_folder_gives_the_usual_quantization_or_the_one_named(made, tmp_path, caplog):
    names = ("m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m.imatrix.gguf")
    fill(tmp_path, dict.fromkeys(names, made["text"]) | {"config.json": b'{"model_type": "llama"}'})
    caplog.set_level("INFO", "outlast")
    assert (used(tmp_path), used(f"{tmp_path}:q8_0")) == (["m-Q4_K_M.gguf"], ["m-Q8_0.gguf"])
    assert "Using m-Q4_K_M.gguf" in caplog.text
    fill(tmp_path, {"other-Q2_K.gguf": made["text"]})
    with pytest.raises(ValueError, match=r"several models.*other-Q2_K"):
        used(tmp_path)


def test_safetensors_come_first_unless_gguf_is_asked_for(made, tiny, tmp_path):
    fill(shutil.copytree(tiny, tmp_path, dirs_exist_ok=True), {"m.gguf": made["text"]})
    assert (used(tmp_path), used(tmp_path, prefers_gguf=True)) == (["model.safetensors"], ["m.gguf"])
    with pytest.raises(ValueError, match="has no GGUF model"):
        used(tiny, prefers_gguf=True)


def test_any_part_names_a_split_model(made, tmp_path):
    fill(tmp_path, files := parts(made, "m"))
    first, second, last = files
    assert used(tmp_path / last) == used(tmp_path) == list(files)
    (tmp_path / second).unlink()
    with pytest.raises(ValueError, match=f"lacks {second}"):
        used(tmp_path / first)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("my model.gguf", "does not exist"),
        ("./a/b/model.gguf", "does not exist"),
        ("qwen3:8b", "Ollama has no model qwen3:8b"),
        ("notes.txt", "is a file, and not GGUF"),
        ("mmproj.gguf", "is an mmproj file"),
    ],
)
def test_a_wrong_name_is_explained(made, store, monkeypatch, name, cause):
    fill(store, {"notes.txt": b"text", "mmproj.gguf": made["mmproj"]})
    monkeypatch.chdir(store)
    with pytest.raises(ValueError, match=cause):
        used(name)


@pytest.mark.parametrize(
    ("beside", "chosen"),
    [
        ({"mmproj-F32.gguf": "mmproj", "mmproj-F16.gguf": "mmproj"}, "mmproj-F16.gguf"),
        ({"mmproj-model-f16.gguf": "foreign"}, "mmproj-model-f16.gguf"),
        ({"mmproj-model-f16.gguf": "foreign", "b.gguf": "vision"}, None),
        ({"mmproj-b-F16.gguf": "foreign"}, None),
        ({"mmproj-b-F16.gguf": "foreign", "a.mmproj-Q8_0.gguf": "foreign", "b.gguf": "vision"}, "a.mmproj-Q8_0.gguf"),
        ({"mmproj-F16.gguf": "foreign", "mmproj-x.gguf": "mmproj", "b.gguf": "vision"}, "mmproj-x.gguf"),
    ],
)
def test_only_its_own_mmproj_is_taken(made, tmp_path, beside, chosen):
    fill(tmp_path, {name: made[kind] for name, kind in (beside | {"a-Q8_0.gguf": "vision"}).items()})
    assert used(tmp_path / "a-Q8_0.gguf")[1:] == ([chosen] if chosen else [])
    text_only = settings.resolve(EngineArgs(tmp_path / "a-Q8_0.gguf", language_model_only=True))
    assert len(text_only.files.source.versions) == 1


def test_two_that_could_each_be_its_mmproj_are_refused(made, tmp_path):
    fill(tmp_path, {"a.gguf": made["vision"], "mmproj-F16.gguf": made["foreign"]})
    converter.rewrite(tmp_path / "mmproj-F16.gguf", tmp_path / "mmproj-F32.gguf", metadata={"general.name": "Third"})
    with pytest.raises(ValueError, match=r"could each be the mmproj.*--language-model-only"):
        used(tmp_path)


def test_an_mmproj_of_another_width_or_a_damaged_one_is_passed_over(made, tmp_path, caplog):
    fill(tmp_path, {"a.gguf": made["vision"], "mmproj-a.gguf": made["narrow"], "mmproj.gguf": made["mmproj"][:999]})
    assert used(tmp_path) == ["a.gguf"]
    assert "mmproj.gguf is cut short" in caplog.text


@pytest.fixture
def published(hub, made):
    hub.files = dict.fromkeys(("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-UD-Q2_K_XL.gguf", "m [x]-F16.gguf"), made["text"])
    hub.files |= parts(made, "Q8_0/m-Q8_0") | {"README.md": b"", "config.json": b'{"model_type": "llama"}'}
    return hub


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (f"{NAME}:q4_k_s", "m-Q4_K_S.gguf"),
        (f"{NAME}:Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        (f"hf.co/{NAME}:Q8_0", "Q8_0/"),
        (f"{NAME}/Q8_0/m-Q8_0-00002-of-00003.gguf", "Q8_0/"),
        (f"{NAME}/m [x]-F16.gguf", "m [x]-F16.gguf"),
    ],
)
def test_only_the_named_files_are_fetched(published, repository, name, file):
    files = resolve_model(replace(repository, name=name), {})
    assert published.fetched == {name for name in published.files if name.startswith(file)}
    assert files.folder.name == COMMIT  # replicas pin it


@pytest.mark.parametrize("tag", ["", ":Q8_0"])
def test_then_no_hub_is_needed(published, repository, cut_off, tag):
    del published.files["m [x]-F16.gguf"]
    files = resolve_model(named := replace(repository, name=NAME + tag), {})
    assert len(published.fetched) == (3 if tag else 1)
    cause = cut_off()
    assert (resolve_model(named, {}), find_tokenizer(named)) == (files, files.gguf_file)
    with pytest.raises(ValueError, match=cause):
        used(replace(repository, name=f"{NAME}:Q4_K_S"))


def test_an_unknown_tag_lists_the_known_ones(published, repository):
    with pytest.raises(ValueError, match="tag Q4_K: pick one of F16, Q4_K_M, Q4_K_S, Q8_0, UD-Q2_K_XL"):
        used(replace(repository, name=f"{NAME}:Q4_K"))
    assert not published.fetched


def test_one_mmproj_is_fetched_and_only_for_images(hub, made, repository):
    hub.files = {"m-Q8_0.gguf": made["vision"], "mmproj-F32.gguf": made["mmproj"], "mmproj-F16.gguf": made["foreign"]}
    assert used(repository, takes_images=False) == list(hub.fetched) == ["m-Q8_0.gguf"]
    assert used(repository) == sorted(hub.fetched) == ["m-Q8_0.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize("first_bytes", [100_000, 1])
def test_dummy_weights_need_only_the_header(hub, made, repository, monkeypatch, caplog, first_bytes):
    hub.files = {"m-Q8_0.gguf": made["text"]}
    monkeypatch.setattr(previews, "_FIRST_BYTES", first_bytes)
    caplog.set_level("INFO", "outlast")
    files = resolve_model(repository, {}, dummy=True)
    is_whole = files.gguf_file.read_bytes() == made["text"]
    assert is_whole == ("Downloading all of" in caplog.text) == (first_bytes == 1)
    shapes = [
        {name: each.shape for name, each in found.source.tensors.items()}
        for found in (files, resolve_model(repository, {}))
    ]
    assert shapes[0] == shapes[1]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return tmp_path


def blob(store, data):
    digest = hashlib.sha256(data).hexdigest()
    fill(store, {f"blobs/sha256-{digest}": data})
    return f"sha256:{digest}"


def manifest(store, **layers):
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(store, data), "size": len(data)}
        for kind, data in layers.items()
    ]
    return json.dumps({"schemaVersion": 2, "config": {"digest": blob(store, b"{}")}, "layers": listed}).encode()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama3.2", "manifests/registry.ollama.ai/library/llama3.2/latest"),
        ("Qwen3:8B", "manifests-v2/ollama.com/library/qwen3/8b"),
        ("someone/tuned:v1", "manifests/registry.ollama.ai/someone/tuned/v1"),
        ("hf.co/owner/repo:Q4_K_M", "manifests/hf.co/owner/repo/Q4_K_M"),
    ],
)
def test_a_model_that_ollama_has_stored(made, store, name, path):
    params = b'{"temperature": 0.6, "repeat_penalty": 1.1, "stop": ["<|im_end|>"]}'
    fill(store, {path: manifest(store, model=made["vision"], projector=made["foreign"], params=params)})
    before = sorted(store.rglob("*"))
    files = resolve_model(Repository(name), {})
    assert [Path(path).read_bytes() for path in files.source.versions] == [made["vision"], made["foreign"]]
    assert files.generation_config.items() >= {"temperature": 0.6, "repetition_penalty": 1.1}.items()
    assert sorted(store.rglob("*")) == before


def test_a_list_of_manifests_gives_the_one_for_llama_cpp(made, store, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(store))
    store /= ".ollama/models"
    children = [
        {"runner": "mlx", "digest": "sha256:" + 64 * "0"},
        {"runner": "ggml", "digest": blob(store, manifest(store, model=made["vision"]))},
        {"runner": "llamacpp", "digest": blob(store, manifest(store, model=made["text"]))},
    ]
    fill(store, {"manifests-v2/ollama.com/library/m/latest": json.dumps({"manifests": children}).encode()})
    assert resolve_model(Repository("m"), {}).gguf_file.read_bytes() == made["text"]


def test_what_ollama_lists_and_cannot_run_is_refused(made, store):
    cases = {
        "cloud or MLX model": b'{"layers": null}',
        "has a GGUF adapter": manifest(store, model=made["text"], adapter=b"GGUF"),
        "not one of Ollama's manifests": b'{"layers": [1]}',
        "has the digest '../x'": b'{"layers": [{"mediaType": "model", "digest": "../x"}]}',
    }
    for cause, data in cases.items():
        fill(store, {"manifests/registry.ollama.ai/library/m/latest": data})
        with pytest.raises(ValueError, match=cause):
            used("m")
