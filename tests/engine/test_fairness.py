"""On a real server. The simulator has the bound in steps; here a small request only has to end first."""

import httpx
import pytest

from benchmarks.launch import launch
from outlast import SamplingParams
from tests.support import answer, checkpoints, wait_until

HEAVY = {
    "logprobs": {"prompt": "a", "n": 8, "max_tokens": 16_000, "logprobs": 20},
    "choices": {"prompt": "a", "n": 1024, "max_tokens": 4000},
    "prompts": {"prompt": [f"row {row}" for row in range(1000)], "max_tokens": 4000},
    "prefill": {"prompt": [5 + at % 500 for at in range(120_000)], "max_tokens": 1},
}


@pytest.fixture(scope="module")
def long_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    with launch(checkpoints.save_model(folder, num_hidden_layers=1, max_position_embeddings=131_072)) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("heavy", HEAVY)
def test_a_small_request_does_not_wait_for_a_heavy_one(long_server, heavy):
    def count(name):
        return long_server.metrics().get(name, 0)

    url, ended = f"{long_server.url}/v1/completions", count("vllm:request_success_total")
    with httpx.stream("POST", url, json=HEAVY[heavy] | {"stream": True, "ignore_eos": True}, timeout=60) as reply:
        reply.raise_for_status()
        wait_until(lambda: count("vllm:num_requests_running"))
        httpx.post(url, json={"prompt": "b", "max_tokens": 1}, timeout=60).raise_for_status()
        assert wait_until(lambda: count("vllm:request_success_total") - ended) == 1
        assert count("vllm:num_requests_running")
    wait_until(lambda: not count("vllm:num_requests_running") + count("vllm:num_requests_waiting"))


@pytest.mark.parametrize("together", [True, False])
def test_scoring_the_choices_of_a_question_computes_it_once(llm, together):
    question = [7 + at * 11 % 400 for at in range(16 * 12 + 1)]
    prompts = [{"prompt_token_ids": question + [choice] * 3} for choice in range(10, 14)]
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=2)
    apart = llm.generate([each | {"cache_salt": f"{together}{at}"} for at, each in enumerate(prompts)], params)
    llm.reset_prefix_cache()
    batches = [prompts] if together else [[each] for each in prompts]
    shared = [result for batch in batches for result in llm.generate(batch, params)]
    assert [result.num_cached_tokens for result in apart] == [0] * 4
    assert [result.num_cached_tokens for result in shared] == [0, 192, 192, 192]
    assert list(map(answer, shared)) == list(map(answer, apart))
