import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.launch import launch


@pytest.mark.outside_tools
@pytest.mark.timeout(900)
def test_no_generated_request_causes_a_server_error(tiny, tmp_path):
    with launch(tiny, "--max-model-len=64") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        subprocess.run([*command, "--checks=not_a_server_error", "--seed=1"], cwd=tmp_path, check=True)
        metrics = server.metrics()
    assert metrics["vllm:generation_tokens_total"] > 0
    assert metrics["outlast:worker_restarts_total"] == 0
