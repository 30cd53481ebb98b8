"""A model that will not fit is refused before its download, from a stand-in for the Hub."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from outlast import LLM, EngineArgs, InvalidInputError
from outlast.api.resolving import fit, settings
from outlast.api.resolving.profiles import profiles_of
from outlast.backends.protocol import Traits
from outlast.common import machine
from outlast.frontend.hub import previews
from outlast.models.registry import describe
from outlast.worker.loading import sizing
from tests.support import checkpoints, converter
from tests.support.hub import NAME
from tests.support.published import config_files

pytestmark = pytest.mark.slow

WEIGHTS = "model.safetensors"
QWEN3_8B_BYTES = 16_381_470_720  # the total_size in its published index


class DownloadBeganError(BaseException):
    pass


@pytest.fixture
def args(hub, tmp_path):
    usual = {"download_dir": str(tmp_path / "cache"), "hf_token": False, "num_threads": 1}
    return lambda model=NAME, **given: EngineArgs(model, **usual | given)


@pytest.fixture
def room(monkeypatch):
    def leave(memory_gib=1000, disk_bytes=1 << 50):
        monkeypatch.setattr(machine, "available_memory_bytes", lambda: int(memory_gib * 2**30))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 50, free=disk_bytes))

    return leave


@pytest.fixture
def publish(hub, monkeypatch):
    """Lists a published config with weights of a size, whose download ends the start."""

    def begin(*_, **__):
        raise DownloadBeganError

    def under_its_name(name="Qwen--Qwen3-8B", size_bytes=QWEN3_8B_BYTES, **changes):
        hub.files["config.json"] = json.dumps(json.loads(config_files()[name].read_text()) | changes).encode()
        hub.sizes[WEIGHTS] = size_bytes
        monkeypatch.setattr("outlast.frontend.hub.transfer.fetch", begin)

    return under_its_name


@pytest.mark.parametrize(
    ("memory_gib", "way_out"),
    [
        (7.5, "It would fit with --quantization int4, for requests of up to [0-9,]+ tokens"),
        pytest.param(11, "It would fit with --quantization int8", marks=pytest.mark.exhaustive),
        pytest.param(3, "No other form of it would fit", marks=pytest.mark.exhaustive),
    ],
)
def test_a_published_model_is_refused_with_a_form_that_fits(publish, room, args, memory_gib, way_out):
    publish(), room(memory_gib)
    with pytest.raises(InvalidInputError, match=f"{NAME} will not fit.*{way_out}") as refusal:
        settings.resolve(args())
    assert float(re.search(r"needs (\S+) GiB", str(refusal.value))[1]) == pytest.approx(11.9, abs=0.4)  # 12.25 bits
    if named := re.search(r"--quantization (\w+)", str(refusal.value)):
        with pytest.raises(DownloadBeganError):
            settings.resolve(args(quantization=named[1]))


def test_it_refuses_exactly_what_a_real_start_refuses(hub, args, tiny, monkeypatch):
    def room_for(memory_bytes):
        """So that the worker gets that much, after the journal and the tokenizer."""
        total = (memory_bytes + 2048 * json.loads(hub.files["config.json"])["vocab_size"]) * 16 // 15
        monkeypatch.setattr(machine, "available_memory_bytes", lambda: total)

    room_for(90 << 20)
    with pytest.raises(InvalidInputError) as real:
        LLM(tiny, num_threads=1)
    with pytest.raises(InvalidInputError, match="No other form") as early:
        settings.resolve(args())
    assert str(real.value).partition(":")[0] in str(early.value)
    assert WEIGHTS not in hub.fetched
    room_for(110 << 20)
    assert isinstance(profiles_of(settings.resolve(args()).worker, is_timed=False), list)
    monkeypatch.setattr(fit, "profiles_of", None)  # a cached model is not sized
    assert settings.resolve(args()).worker.model.tensors


def test_only_a_lack_of_memory_is_called_one(publish, room, args):
    publish(), room(20)
    with pytest.raises(DownloadBeganError):  # after which the start says that this is less than a block
        settings.resolve(args(kv_cache_memory_bytes=1))


@pytest.mark.exhaustive
def test_a_cache_that_is_too_large_is_named(publish, room, args):
    publish(), room(20)
    with pytest.raises(
        InvalidInputError, match=r"leaves free is [\d,]+\. It would fit without --kv-cache-memory-bytes"
    ):
        settings.resolve(args(kv_cache_memory_bytes=15 << 30))


@pytest.mark.exhaustive
def test_memory_and_disk_are_reported_together(publish, room, args):
    publish(), room(7.5, 1 << 30)
    with pytest.raises(InvalidInputError, match=r"is available\. The download needs 15\.26 GiB of disk.*int4"):
        settings.resolve(args())


def test_other_machines_are_not_held_to_this_ones_memory(publish, room, args, caplog):
    publish(), room(11)
    with pytest.raises(DownloadBeganError):
        settings.resolve(args(), "cuda")
    assert "will not fit" not in caplog.text
    with pytest.raises(DownloadBeganError):
        settings.resolve(args(), "native", only_downloads=True)
    assert re.search("WARNING.*will not fit on this machine.*--quantization int8", caplog.text)


@pytest.mark.exhaustive
def test_one_of_several_models_has_the_budget(publish, room, args):
    publish(), room(3)
    with pytest.raises(DownloadBeganError):
        settings.resolve(args(), budget_bytes=20 << 30)
    room(100)
    with pytest.raises(InvalidInputError, match=r"10\.00 GiB is available.*int8"):
        settings.resolve(args(), budget_bytes=10 << 30)


@pytest.mark.exhaustive
def test_a_checkpoint_that_is_smaller_than_its_config_says_is_given_a_chance(publish, room, args):
    schemes = {name: {"weights": {"num_bits": bits, "type": "int"}} for name, bits in (("few", 8), ("most", 4))}
    mixed = {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": schemes}}
    publish(size_bytes=6 << 30, **mixed), room(8)
    with pytest.raises(DownloadBeganError):
        settings.resolve(args())
    publish(size_bytes=9 << 30, **mixed)
    with pytest.raises(InvalidInputError, match="will not fit"):
        settings.resolve(args())


@pytest.mark.exhaustive
def test_a_draft_model_counts(publish, room, args, tiny):
    publish(), room(6)
    with pytest.raises(InvalidInputError, match=r"draft model.*It would fit with --no-speculation"):
        settings.resolve(args(tiny, draft_model=NAME))


@pytest.mark.exhaustive
def test_transformers_code_is_offered_no_quantization(publish, room, args):
    publish(), room(22)
    with pytest.raises(InvalidInputError, match=r"needs 3\d\.\d+ GiB.*It would fit with --dtype bfloat16,"):
        settings.resolve(args(model_impl="transformers"))


@pytest.mark.exhaustive
def test_a_cache_for_only_short_requests_is_a_warning(publish, room, args, caplog):
    publish(), room(12.75)
    with pytest.raises(DownloadBeganError):
        settings.resolve(args())
    assert re.search(r"requests of only [\d,]+ tokens. It would fit with --quantization int8", caplog.text)


def test_too_little_disk_counts_only_what_is_still_to_come(hub, room, args):
    room(disk_bytes=len(hub.files[WEIGHTS]) - 1)
    with pytest.raises(InvalidInputError, match=r"GiB of disk, and .*cache has.*--download-dir"):
        settings.resolve(args(), "native")
    assert WEIGHTS not in hub.fetched
    room(disk_bytes=len(hub.files[WEIGHTS]))
    settings.resolve(args(), "native")
    hub.commit = "1" * 40  # with the same weights
    room(disk_bytes=0)
    assert settings.resolve(args(), "native").files.folder.name == hub.commit


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    sizes = {"hidden_size": 192, "intermediate_size": 2048, "max_position_embeddings": 64}
    model = checkpoints.save_model(folder / "model", dtype=torch.float32, **sizes)
    converter.convert(model, folder / "m-F32.gguf", split_max_tensors=8)
    for tag in ("F16", "Q8_0"):
        converter.convert(model, folder / f"m-{tag}.gguf", tag)
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.gguf")}


def test_a_gguf_file_that_fits_is_named(hub, quantized, room, args, tmp_path, monkeypatch):
    hub.files = quantized | {"other-Q4_0.gguf": b"another model"}
    monkeypatch.setattr(previews, "_FIRST_TRY_BYTES", 1000)
    room(disk_bytes=len(quantized["m-F16.gguf"]))
    with pytest.raises(InvalidInputError, match=f"{NAME}:F32 is not downloaded.*It would fit as {NAME}:F16,"):
        settings.resolve(args(f"{NAME}:F32"))
    room()
    config = settings.resolve(args(f"{NAME}:Q8_0", load_format="dummy")).worker
    [small] = profiles_of(config, is_timed=False)
    working_bytes = sizing.working_bytes(describe(config.model)[1], config, Traits())
    budget = int(1.3 * small.weight_bytes) + working_bytes  # floats are held in 12 bits, and Q8_0 in 8.5
    with pytest.raises(InvalidInputError, match=f"{NAME}:F32 will not fit.*It would fit as {NAME}:Q8_0,"):
        settings.resolve(args(f"{NAME}:F32"), budget_bytes=budget)
    assert not list(tmp_path.rglob("*.gguf"))
    assert settings.resolve(args(f"{NAME}:Q8_0"), budget_bytes=budget).files.gguf_file.name == "m-Q8_0.gguf"
