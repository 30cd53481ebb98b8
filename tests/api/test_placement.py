"""Which device is chosen, and what is said about it. The driver is a small library that the test compiles."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

from outlast import EngineArgs, InvalidInputError
from outlast.api.resolving import placement

DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return atoi(getenv("STATUS")); }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* gpu, int ordinal) { *gpu = 7; return 0; }
int cuDeviceGetName(char* name, int size, int gpu) { strcpy(name, "RTX"); return gpu != 7; }
int cuDeviceTotalMem_v2(size_t* bytes, int gpu) { *bytes = 24ul << 30; return 0; }
int cuDeviceGetAttribute(int* out, int which, int gpu) { *out = which == 75 ? atoi(getenv("MAJOR")) : 5; return 0; }
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", folder / "libcuda.so.1"], input=DRIVER.encode(), check=True)
    return folder


@pytest.fixture
def machine(driver, tmp_path, monkeypatch, caplog):
    def make(status=0, major=8, torch="12.6", release="2.11.0+cu126", triton="3.10.0", compiler="cc"):
        for name, value in {"LD_LIBRARY_PATH": driver, "STATUS": status, "MAJOR": major, "TRITON_INTERPRET": 0}.items():
            monkeypatch.setenv(name, str(value))
        if torch is not ...:
            (tmp_path / "torch").mkdir()
            (tmp_path / "torch" / "__init__.py").touch()
            (tmp_path / "torch" / "version.py").write_text(f"__version__ = {release!r}\ncuda = {torch!r}")
        if triton:
            (tmp_path / "triton.py").write_text(f"__version__ = {triton!r}")
        monkeypatch.setenv("CC", compiler)
        monkeypatch.setattr(sys, "path", [str(tmp_path), *(at for at in sys.path if not Path(at, "torch").exists())])
        monkeypatch.setitem(sys.modules, "torch", None)  # as the `outlast` command does

    caplog.set_level(logging.INFO, "outlast")
    return make


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"status": 100}, "the NVIDIA driver shows no GPU"),
        ({"status": 803}, "gave error 803"),
        ({"major": 7}, "the RTX has compute capability 7.5"),
        ({"torch": ...}, "needs PyTorch: install"),
        ({"torch": None}, "needs a PyTorch that was built with CUDA"),
        ({"torch": "13.0"}, "the driver has CUDA 12 and PyTorch needs 13.0"),
        ({"triton": False}, "needs Triton"),
        ({"triton": "3.5.1"}, "needs Triton 3.6 or later, and 3.5 is installed"),
        ({"release": "2.9.1"}, "needs PyTorch 2.11 or later, and 2.9 is installed"),
        ({"compiler": "no-such-cc"}, "needs a C compiler for Triton"),
    ],
)
@pytest.mark.linux
def test_the_cpu_is_used_with_the_reason_unless_a_gpu_was_asked_for(machine, caplog, state, reason):
    machine(**state)
    assert placement.choose_backend(EngineArgs()) == "native"
    assert "Using the CPU, since" in caplog.text
    assert reason in caplog.text
    with pytest.raises(InvalidInputError, match=reason):
        placement.choose_backend(EngineArgs(device="cuda"))


@pytest.mark.parametrize(
    ("args", "backend"),
    [
        ({}, "cuda"),
        ({"backend": "torch"}, "cuda"),
        ({"device": "cuda:0", "quantization": "int8"}, "cuda"),
        ({"device": "cpu"}, "native"),
        ({"device": "cpu", "backend": "torch"}, "torch"),
        ({"backend": "native"}, "native"),
        ({"instruction_set": "avx2"}, "native"),
    ],
)
@pytest.mark.linux
def test_a_usable_gpu_is_used_unless_an_argument_means_the_cpu(machine, args, backend):
    machine()
    assert placement.choose_backend(EngineArgs(**args)) == backend


@pytest.mark.parametrize(
    ("asked", "stored", "overflows", "dtype"),
    [
        ("auto", "float32", False, "bfloat16"),
        ("auto", "float16", False, "float16"),
        ("auto", "float16", True, "bfloat16"),
        ("float16", "bfloat16", True, "bfloat16"),
        ("float32", "bfloat16", True, "float32"),
    ],
)
def test_the_type_on_a_gpu(asked, stored, overflows, dtype):
    assert placement.choose_dtype(asked, "cuda", stored=stored, overflows_float16=overflows) == dtype
