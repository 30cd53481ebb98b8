import contextlib
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.launch import launch
from outlast import LLM, AsyncEngineArgs, AsyncLLMEngine
from tests.support import checkpoints, vision
from tests.support import faults as fault_rules

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_ignore = [] if sys.platform == "linux" else ["cuda", "parallel"]  # Triton and tensor parallelism need Linux


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny):
    return checkpoints.reference_model(tiny)


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny, max_logprobs=-1) as shared:
        yield shared


@pytest.fixture(scope="session")
def engine(tiny):
    with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny, disable_log_stats=True)) as shared:
        yield shared


@pytest.fixture
def new_engine(tiny):
    with contextlib.ExitStack() as stack:
        yield lambda model=tiny, **args: stack.enter_context(AsyncLLMEngine(AsyncEngineArgs(model, **args)))


@pytest.fixture(scope="session")
def server(tiny):
    with launch(tiny, "--served-model-name", "tiny", "alias", "--enable-prompt-tokens-details") as shared:
        yield shared


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Reaches the workers of every engine and server that the test starts."""
    (tmp_path / "faults").mkdir()
    monkeypatch.setenv(fault_rules.VARIABLE, str(tmp_path / "faults"))
    monkeypatch.setenv("PYTHONPATH", str(fault_rules.INJECTION), prepend=os.pathsep)
    monkeypatch.syspath_prepend(fault_rules.INJECTION)
    return fault_rules.Faults(tmp_path / "faults")


@pytest.fixture(scope="session")
def tiny_qwen_vl(tmp_path_factory):
    return vision.save_vision_model(tmp_path_factory.mktemp("qwen-vl"), "qwen2_vl")


@pytest.fixture(scope="session")
def seeing(tiny_qwen_vl):
    with LLM(tiny_qwen_vl) as shared:
        yield shared
