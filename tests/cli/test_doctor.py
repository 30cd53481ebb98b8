"""`outlast doctor`, on folders that have no weights."""

import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.random_checkpoints import CONFIGS
from outlast import LLM, EngineArgs
from outlast.api.resolving import settings
from outlast.worker.loading import profiling
from tests.support import jobs

pytestmark = pytest.mark.slow


def findings(*words):
    status, said = jobs.run(*words, command="doctor")
    return status, {line[:10].strip(): line[10:] for line in said.splitlines()}


def test_it_foresees_what_an_engine_takes(tiny, tmp_path, caplog):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    status, found = findings(tmp_path, "--num-threads=1", "--kv-cache-memory-bytes=100000")
    caplog.set_level("INFO", "outlast")
    LLM(tiny, num_threads=1, kv_cache_memory_bytes=100_000).shutdown()
    kernels, tokens = re.search(r"Ready: (.*?); .*KV cache: (\S+) tokens", caplog.text).groups()
    assert (status, found["Runs on"], found["Fits"]) == (0, kernels, f"yes, with requests of up to {tokens} tokens")
    assert found["Kernels"].startswith(kernels.split()[0] + ";")
    assert found["Cores"].startswith("1 threads")
    assert re.fullmatch(r"about [1-9][\d,]* tokens/s for one stream, [1-9][\d,]* for prompts", found["Speed"])


def test_a_draft_model_takes_memory_from_the_model(tiny, monkeypatch):
    monkeypatch.setattr(profiling, "_rates", lambda *_: (1, 1))
    config = settings.resolve(EngineArgs(tiny, draft_model=tiny, load_format="dummy", num_threads=1)).worker
    config = replace(config, memory_bytes=128 << 20)
    [alone], [model, draft] = map(profiling.profile_models, (replace(config, draft=None), config))
    halved = (draft.weight_bytes + draft.cache_bytes) / 2  # a default KV cache takes half of what is free
    assert alone.cache_bytes - model.cache_bytes == pytest.approx(halved, rel=0.02)


def test_a_model_that_does_not_fit_is_sized_in_its_own_format(tmp_path):
    scheme = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
    needed = []
    for packing in (None, {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}):
        config = CONFIGS["llama"]().to_dict() | {"intermediate_size": 1 << 20, "num_hidden_layers": 400}
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": packing}))
        status, found = findings(tmp_path)
        assert (status, "Speed" in found) == (1, False)
        needed.append(float(re.match(r"no. The model needs (\S+) GiB", found["Fits"])[1]))
    parameters = 400 * 3 * 4096 * 2**20 / 2**30
    assert needed == pytest.approx([parameters * 12.25 / 8, parameters * 4.25 / 8], rel=0.03)


def test_without_a_model_it_describes_the_machine():
    status, found = findings()
    assert (status, {"Kernels", "Cores", "Memory", "GPU"} <= found.keys(), "Model" in found) == (0, True, False)
