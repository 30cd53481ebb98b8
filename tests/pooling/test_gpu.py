"""Pooling on the GPU's path, which without --gpu runs in Triton's interpreter."""

import numpy as np
import pytest

from outlast import LLM
from tests.support.encoders import TEXTS, InProcess, cosines, save_pooling_model

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.mark.parametrize(("model_type", "dtype"), [("mpnet", "auto"), ("gemma3_text", "float32"), ("qwen3", "float32")])
@pytest.mark.linux
def test_vectors_match_the_cpus(tmp_path, model_type, dtype):
    folder, texts = save_pooling_model(tmp_path, model_type), [TEXTS[1], TEXTS[3], TEXTS[0]]
    with LLM(folder, device="cuda", dtype=dtype, max_num_seqs=2, max_model_len=128, max_num_batched_tokens=64) as llm:
        ours = np.array([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)])
    assert cosines(ours, InProcess(folder, "torch").encode(texts)).min() > 0.9999
