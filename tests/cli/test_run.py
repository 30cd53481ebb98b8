"""Programs that import vllm, run unchanged."""

import importlib.util
import os
import subprocess
import sys

import httpx
import pytest

from benchmarks.launch import launch
from outlast import SamplingParams

pytestmark = pytest.mark.slow

PROGRAM = """
import importlib, importlib.metadata, pkgutil, sys
import outlast, vllm
from vllm import LLM, SamplingParams
from vllm.engine.async_llm_engine import AsyncLLMEngine, _log_task_completion
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.reasoning import ReasoningParserManager as Parsers
from vllm.v1.engine.async_llm import AsyncLLM

for module in pkgutil.walk_packages(vllm.__path__, "vllm."):
    importlib.import_module(module.name)
assert AsyncLLM is AsyncLLMEngine is outlast.AsyncLLMEngine
assert importlib.metadata.version("vllm") == vllm.__version__ == "0.11.0"
llm = LLM(model=sys.argv[1], gpu_memory_utilization=0.9, swap_space=4, enforce_eager=True, max_num_seqs=None)
for refused in ({"sampling_params": vllm.PoolingParams()}, {"lora_request": LoRARequest("a", 1, "/a")}):
    try:
        llm.generate("A", **refused)
    except VLLMValidationError as error:
        print(error.parameter)
try:
    Parsers.get_reasoning_parser(next(iter(Parsers.reasoning_parsers)))
except VLLMValidationError as error:
    print(error.parameter)
print(llm.generate("A", SamplingParams(seed=1))[0].outputs[0].token_ids)
sys.exit(7)
"""


def test_a_program_for_vllm(tiny, llm, tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "outlast", "run", "python", tmp_path / "app.py", tiny]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    expected = llm.generate("A", SamplingParams(seed=1), use_tqdm=False)[0].outputs[0].token_ids
    refused = ["sampling_params", "lora_request", "vllm.reasoning"]
    assert (result.returncode, result.stdout.splitlines()) == (7, [*refused, str(expected)])
    assert importlib.util.find_spec("vllm") is None


@pytest.mark.parametrize("start", ["vllm serve", "python3 -m vllm.entrypoints.openai.api_server --model"])
@pytest.mark.linux
def test_the_server_under_vllms_names_and_variables(tiny, start):
    cpu = min(os.sched_getaffinity(0))
    variables = {"VLLM_CPU_KVCACHE_SPACE": "0.001", "VLLM_CPU_OMP_THREADS_BIND": str(cpu), "VLLM_API_KEY": "k"}
    flags = ["--served-model-name", "Named", "--max-model-len", "1K"]
    with (
        launch(tiny, *flags, command=("run", *start.split()), env=os.environ | variables) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": "Bearer k"}) as client,
    ):
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 1024
        body = {"model": "Named", "messages": [{"role": "user", "content": "A"}], "ignore_eos": True}
        assert client.post("/v1/chat/completions", json=body).json()["usage"]["total_tokens"] == 1024
        assert server.worker().cpu_affinity() == [cpu]


def test_a_missing_command_is_named():
    result = subprocess.run([sys.executable, "-m", "outlast", "run", "no-such-tool"], capture_output=True, text=True)
    assert (result.returncode, "cannot run no-such-tool" in result.stderr) == (127, True)
