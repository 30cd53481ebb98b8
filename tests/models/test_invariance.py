"""Windows, states, experts and integer kernels keep the promise that a request's bits depend on the request alone."""

import pytest

from outlast import SamplingParams
from tests.models.test_families import save
from tests.support import PROSE, answer, run_all
from tests.support.checkpoints import BLOCK_BYTES, save_model
from tests.support.quantizers import SHAPE, as_awq, as_fp8, as_gptq, as_mxfp4

pytestmark = pytest.mark.slow

COMMON = {"max_tokens": 70, "ignore_eos": True, "logprobs": 3}
JOBS = [
    (PROSE[:900], SamplingParams(temperature=0, **COMMON)),
    (PROSE[:650], SamplingParams(seed=1, n=3, **COMMON)),
    (PROSE[:400], SamplingParams(seed=2, prompt_logprobs=1, **COMMON)),
]
GEMMA_EXPERTS = {"num_experts": 7, "top_k_experts": 2, "moe_intermediate_size": 45}
MODELS = {
    "gemma2": lambda folder: as_gptq(save_model(folder, "gemma2", sliding_window=40, **SHAPE), desc_act=True),
    "gemma3": lambda folder: save_model(folder, "gemma3_text", sliding_window=33, num_hidden_layers=7),
    "mistral": lambda folder: as_awq(save_model(folder, "mistral", sliding_window=21, **SHAPE)),
    "gpt2": lambda folder: save_model(folder, "gpt2", head_dim=..., num_key_value_heads=...),
    "qwen3.5": lambda folder: save(folder, "qwen3_5_moe_text", num_experts=7),
    "gemma4": lambda folder: save(folder, "gemma4_text", enable_moe_block=True, **GEMMA_EXPERTS),
    "gpt-oss": lambda folder: as_mxfp4(save(folder, "gpt_oss", num_local_experts=7, **SHAPE)),
}
MORE_MODELS = {
    "gemma4 unified": lambda folder: save(folder, "gemma4_unified_text"),
    "ministral3": lambda folder: as_fp8(save(folder, "ministral3", **SHAPE), (None, None), activation_scheme="static"),
    "mixtral": lambda folder: save(folder, "mixtral", num_local_experts=7),
    "olmo3": lambda folder: as_gptq(save(folder, "olmo3", **SHAPE)),
    "qwen2 moe": lambda folder: save(folder, "qwen2_moe sliding", num_experts=7),
    "qwen3 next": lambda folder: save(folder, "qwen3_next", num_experts=7),
    "smollm3": lambda folder: as_awq(save(folder, "smollm3", **SHAPE)),
}


@pytest.mark.parametrize("name", [*MODELS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_MODELS)])
def test_in_a_batch_on_a_hit_and_through_deaths(tmp_path, faults, new_engine, name):
    (MODELS | MORE_MODELS)[name](folder := tmp_path / "model")
    alone = list(map(answer, run_all(new_engine(folder, enable_prefix_caching=False, max_num_seqs=1), JOBS)))
    engine = new_engine(folder, max_num_batched_tokens=37, num_threads=3)
    for position in (100, 330):
        faults.add("SIGKILL", position=position)
    assert list(map(answer, run_all(engine, JOBS))) == alone
    assert engine.stats().restarts["killed"] == 2
    again = run_all(engine, JOBS)
    assert list(map(answer, again)) == alone
    cached, length = again[0].num_cached_tokens, len(again[0].prompt_token_ids)
    if name in ("qwen3.5", "qwen3 next"):  # its snapshot may lie a turn's opening before the end
        assert (length - 8) // 16 * 16 <= cached < length
    else:
        assert cached == (length - 1) // 16 * 16


def test_a_window_lets_a_sequence_outgrow_the_cache_and_resume_without_a_new_prefill(tmp_path, faults, new_engine):
    folder, job = save_model(tmp_path / "model", "mistral", sliding_window=40), (list(range(4, 500)) * 2, JOBS[0][1])
    expected = answer(run_all(new_engine(folder), [job])[0])
    small = new_engine(folder, kv_cache_memory_bytes=8 * BLOCK_BYTES, max_num_batched_tokens=32)  # 128 tokens
    faults.add("SIGKILL", position=1020)
    assert answer(run_all(small, [job])[0]) == expected
    assert (small.stats().restarts["killed"], small.stats().computed_prompt_tokens) == (1, 992)


def test_a_state_is_the_same_with_draft_tokens_and_after_preemption(tmp_path, new_engine):
    folder, few = save(tmp_path, "qwen3_5_text"), {"allowed_token_ids": [5, 6], "temperature": 0.3, **COMMON}
    jobs = [([5, 6, 7] * 10 + [seed], SamplingParams(seed=seed, **few)) for seed in range(3)]
    plain = list(map(answer, run_all(new_engine(folder, speculation=False), jobs)))
    for args in ({}, {"kv_cache_memory_bytes": 6 * BLOCK_BYTES}):
        engine = new_engine(folder, **args)
        assert list(map(answer, run_all(engine, jobs))) == plain
        stats = engine.stats()
        assert (0 < stats.accepted_tokens < stats.drafted_tokens, bool(stats.preemptions)) == (True, bool(args))


def test_a_long_conversation_with_state_recomputes_little(tmp_path, faults, new_engine):
    folder = save(tmp_path / "model", "qwen3_5_text", max_position_embeddings=8192)
    prompt, params = list(range(4, 504)) * 6, SamplingParams(seed=1, max_tokens=1000, ignore_eos=True)
    expected = answer(run_all(new_engine(folder), [(prompt, params)])[0])
    engine = new_engine(folder)
    faults.add("SIGKILL", position=3900)
    faults.add("count", position=3900 - 512, times=10)
    [first] = run_all(engine, [(prompt, params)])
    assert (answer(first), faults.fired) == (expected, 2)
    for history in (prompt + first.outputs[0].token_ids, prompt[:-3]):  # the second is without the reasoning
        [second] = run_all(engine, [([*history, 9, 9, 9], SamplingParams(max_tokens=1))])
        assert len(history) - second.num_cached_tokens <= 256 + 16


def test_requests_that_arrive_together_share_the_state_of_their_prefix(tmp_path, new_engine):
    engine, shared = new_engine(save(tmp_path, "qwen3_5_text")), list(range(4, 404))
    results = run_all(engine, [(shared + [10 + at] * 40, SamplingParams(max_tokens=1)) for at in range(6)])
    assert [result.num_cached_tokens for result in results][2:] == [400] * 4


def test_a_long_answer_leaves_the_snapshot_of_its_prompt(tmp_path, new_engine):
    """With one sequence there are 18 slots, and the answer takes 20 snapshots."""
    engine, prompt = new_engine(save(tmp_path, "qwen3_5_text", max_position_embeddings=8192), max_num_seqs=1), [5] * 300
    run_all(engine, [(prompt, SamplingParams(max_tokens=20 * 256, ignore_eos=True))])
    assert run_all(engine, [([*prompt[:-3], 9], SamplingParams(max_tokens=1))])[0].num_cached_tokens == 288
