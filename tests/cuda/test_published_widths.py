"""The self-check on a real GPU, for two layers of each published shape. It must replace nothing."""

import time

import pytest

from benchmarks.random_checkpoints import CONFIGS
from tests.cuda.test_compiling import CASES, save_config
from tests.cuda.worker import ONE_LAYER, build_worker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(540)]

SHAPES = dict(CASES)
SHAPES["a small one, which the interpreter can run"] = (
    "llama",
    ONE_LAYER | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 100},
    {"dtype": "float16", "max_model_len": 20, "max_num_seqs": 1},
)


@pytest.mark.parametrize("case", SHAPES)
def test_every_kernel_agrees_with_its_twin(gpu, on_gpu, tmp_path, case):
    if not (on_gpu or "interpreter" in case):
        pytest.skip("only on a GPU")
    name, shape, args = SHAPES[case]
    save_config(tmp_path, name, shape)
    start, longest = time.monotonic(), min(CONFIGS[name]().max_position_embeddings, 8192)
    args = {"load_format": "dummy", "max_model_len": longest, "max_num_seqs": 20} | args
    verdict = build_worker(gpu, tmp_path, **args).ready.verdict
    print(f"{time.monotonic() - start:.0f} s, {verdict}")
    assert verdict.failed == {}
    assert verdict.passed.keys() >= {"add_norm", "attention", "sample", "graphs"}
