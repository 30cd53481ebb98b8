import mmap
import shutil

import pytest

from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.common.ipc.progress import ProgressPage
from outlast.models.registry import describe
from outlast.worker.loading import loader
from tests.support.published import model_configs

pytestmark = pytest.mark.slow

# The sizes of llama.cpp's published files.
Q4_K_M_BYTES = {"meta-llama--Meta-Llama-3.1-8B": 4.92e9, "Qwen--Qwen3-8B": 5.03e9, "Qwen--Qwen3-30B-A3B": 18.6e9}


@pytest.mark.parametrize("name", Q4_K_M_BYTES)
def test_it_takes_a_little_less_than_q4_k_m(tmp_path, name):
    shutil.copy(model_configs() / f"{name}_config.json", tmp_path / "config.json")
    config = settings.resolve(EngineArgs(tmp_path, load_format="dummy", quantization="int4", device="cpu")).worker
    (_, model), progress = describe(config.model), ProgressPage(mmap.mmap(-1, 64))
    reader = loader.create_reader(config, model, progress, lambda share: None)
    size = loader.create_backend(config, progress, -1, -1).weight_bytes(model.weights(), reader)
    assert 0.9 < size / Q4_K_M_BYTES[name] < 1
