"""With --gpu these tests use a real GPU. Without it the same kernels run in Triton's interpreter."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import triton

from outlast.backends.cuda.backend import CudaBackend
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.memory import driver
from outlast.common import gpu_verdict
from tests.cuda import planted
from tests.cuda.tracing import TracingGpu
from tests.support.rig import Rig, new_progress, plain_rig


@pytest.fixture(autouse=True)
def replaced(tmp_path_factory, monkeypatch):
    """The parts that this test's self-checks may replace. Otherwise a broken kernel would hide behind its twin."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    yield (allowed := {"kept_memory"})
    for verdict in gpu_verdict.stored().values():
        assert {part: why for part, why in verdict.failed.items() if part not in allowed} == {}


@pytest.fixture
def plant_in_workers(monkeypatch):
    """Takes the names of faults in `planted`, by part."""
    injection = str(Path(__file__).parent / "injection")
    monkeypatch.setenv("PYTHONPATH", injection, prepend=os.pathsep)
    monkeypatch.syspath_prepend(injection)
    return lambda **faults: monkeypatch.setenv(planted.VARIABLE, " ".join(map("=".join, faults.items())))


@pytest.fixture(scope="session")
def stand_in_driver(tmp_path_factory):
    """It is compiled against NVIDIA's own header, which Triton ships."""
    library, source = tmp_path_factory.mktemp("driver") / "libcuda.so.1", Path(__file__).with_name("driver.c")
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    subprocess.run(["cc", "-shared", "-fPIC", "-Werror", f"-I{headers}", source, "-o", library], check=True)
    return library


@pytest.fixture
def refuse(request, on_gpu, tmp_path, monkeypatch):
    """Without a GPU, installs the stand-in driver. The result makes that refuse one call."""
    if on_gpu:
        return lambda name: pytest.skip("a real driver cannot be told to refuse")
    library = request.getfixturevalue("stand_in_driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=os.pathsep)
    monkeypatch.setenv("REFUSED", str(refused := tmp_path / "refused"))
    monkeypatch.setattr(driver, "_library", lambda: ctypes.CDLL(library))
    refused.mkdir()
    return lambda name: (refused / name).touch()


@pytest.fixture
def on_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture
def gpu(on_gpu):
    return Gpu("cuda") if on_gpu else TracingGpu()


@pytest.fixture(params=["float32", pytest.param("float16", marks=pytest.mark.exhaustive), "bfloat16"])
def dtype(request, on_gpu):
    if request.param == "bfloat16" and not on_gpu:
        pytest.skip("the interpreter cannot multiply bfloat16")
    return request.param


@pytest.fixture
def triton_rig(gpu):
    def make(dtype="float32", **options):
        return Rig(CudaBackend(gpu, dtype=dtype, threads=1, progress=new_progress(), **options))

    return make


@pytest.fixture
def plain():
    return plain_rig()
