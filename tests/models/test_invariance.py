"""Windows and integer kernels keep the promise that a request's bits depend on the request alone."""

import pytest

from outlast import SamplingParams
from tests.support import PROSE, answer, run_all
from tests.support.checkpoints import BLOCK_BYTES, save_model
from tests.support.quantizers import SHAPE, as_awq, as_gptq

pytestmark = pytest.mark.slow

COMMON = {"max_tokens": 70, "ignore_eos": True, "logprobs": 3}
JOBS = [
    (PROSE[:900], SamplingParams(temperature=0, **COMMON)),
    (PROSE[:650], SamplingParams(seed=1, n=3, **COMMON)),
    (PROSE[:400], SamplingParams(seed=2, prompt_logprobs=1, **COMMON)),
]
MODELS = {
    "gemma2": lambda folder: as_gptq(save_model(folder, "gemma2", sliding_window=40, **SHAPE), desc_act=True),
    "gemma3": lambda folder: save_model(folder, "gemma3_text", sliding_window=33, num_hidden_layers=7),
    "mistral": lambda folder: as_awq(save_model(folder, "mistral", sliding_window=21, **SHAPE)),
    "gpt2": lambda folder: save_model(folder, "gpt2", head_dim=..., num_key_value_heads=...),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_a_batch_on_a_hit_and_through_deaths(tmp_path, faults, new_engine, name):
    MODELS[name](folder := tmp_path / "model")
    alone = list(map(answer, run_all(new_engine(folder, enable_prefix_caching=False, max_num_seqs=1), JOBS)))
    engine = new_engine(folder, max_num_batched_tokens=37, num_threads=3)
    for position in (100, 330):
        faults.add("SIGKILL", position=position)
    assert list(map(answer, run_all(engine, JOBS))) == alone
    assert engine.stats().restarts["killed"] == 2
    again = run_all(engine, JOBS)
    assert list(map(answer, again)) == alone
    assert again[0].num_cached_tokens == (len(again[0].prompt_token_ids) - 1) // 16 * 16


def test_a_window_lets_a_sequence_outgrow_the_cache_and_resume_without_a_new_prefill(tmp_path, faults, new_engine):
    folder, job = save_model(tmp_path / "model", "mistral", sliding_window=40), (list(range(4, 500)) * 2, JOBS[0][1])
    expected = answer(run_all(new_engine(folder), [job])[0])
    small = new_engine(folder, kv_cache_memory_bytes=8 * BLOCK_BYTES, max_num_batched_tokens=32)  # 128 tokens
    faults.add("SIGKILL", position=1020)
    assert answer(run_all(small, [job])[0]) == expected
    assert (small.stats().restarts["killed"], small.stats().computed_prompt_tokens) == (1, 992)
