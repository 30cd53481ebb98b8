"""vLLM's server command, polled by a cluster, and one chat whose steps are slow."""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.launch import launch
from tests.support import checkpoints, wait_until

NAME = "Meta-Llama-3.1-8B-Instruct"
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.slow
def test_a_step_longer_than_the_timeout_is_waited_for(tmp_path, faults):
    rope = ROPE | {"original_max_position_embeddings": 8192}
    folder = checkpoints.save_model(tmp_path / "model", max_position_embeddings=131072, rope_scaling=rope)
    faults.add("crawl", at="progress")
    flags = ["--served-model-name", NAME, "--model", folder, "--max-model-len", 32768]
    command = ("run", "python3", "-m", "vllm.entrypoints.openai.api_server")
    variables = os.environ | {"VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_ENGINE_ITERATION_TIMEOUT_S": "1"}
    messages = [{"role": "system", "content": "You are helpful."}, {"role": "user", "content": "Who are you?"}]
    with (
        (tmp_path / "log").open("wb") as log,
        launch(*flags, command=command, env=variables, log=log) as server,
        httpx.Client(base_url=server.url, timeout=None) as client,
        ThreadPoolExecutor(1) as user,
    ):
        asked = user.submit(client.post, "/v1/chat/completions", json={"model": NAME, "messages": messages})
        wait_until(lambda: client.get("/v1/models").raise_for_status() and asked.done())
        assert asked.result().json()["choices"][0]["finish_reason"] == "stop"
        assert (faults.fired, server.metrics().get("outlast:worker_restarts_total", 0)) == (1, 0)
        wait_until(lambda: "Avg generation throughput" in (tmp_path / "log").read_text())
