"""transformers' model code with the GPU's attention kernels."""

import pytest

from tests.cuda.worker import build_worker
from tests.fallback.tiny import WINDOW, largest_error, needs_transformers_5, save_tiny, tiny_config
from tests.support.divergence import FLOAT32_LIMIT

pytestmark = [pytest.mark.exhaustive, needs_transformers_5]


@pytest.mark.parametrize("model_type", ["gpt_oss", "minicpm3"])
def test_it_matches_transformers(tmp_path, gpu, model_type):
    reference = save_tiny(tmp_path, tiny_config(model_type))
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 20}
    parts = build_worker(gpu, tmp_path, model_impl="transformers", dtype="float32", **sizes)
    assert largest_error(parts, reference, lengths=(WINDOW + 5, 3, 4)) < FLOAT32_LIMIT
