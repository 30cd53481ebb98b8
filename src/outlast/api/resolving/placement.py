"""Chooses the device, the backend and the dtype, without importing PyTorch."""

import importlib.machinery
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from outlast.api.args import EngineArgs
from outlast.api.resolving import gpu_probe
from outlast.common import checks, environment
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger, warn_once

BackendName: TypeAlias = Literal["native", "torch", "cuda"]  # the last is the torch backend with its Triton kernels

ONLINE_QUANTIZATIONS = ("int8", "int4")  # applied to float weights as they load

_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("auto", "float16", "bfloat16", "float32")}
_COMPRESSED_CACHES = ("int8", "fp8", "int4_", "nvfp4", "mxfp4_", "turboquant_", "octave_", "ultraquant_")  # by prefix
_OLDEST_CAPABILITY = [8, 0]  # the first with bfloat16
_OLDEST_VERSIONS = {"PyTorch": (2, 11), "Triton": (3, 6)}
_PROBE_TIMEOUT_S = 60


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    visible: int = 1  # GPUs, of which this is the first


def choose_backend(args: EngineArgs) -> BackendName:
    device = checks.one_of("device", str(args.device or "auto").removesuffix(":0"), ("auto", "cpu", "cuda"))
    backend = checks.one_of("backend", args.backend or "auto", ("auto", "native", "torch"))
    if args.instruction_set and (backend == "torch" or device == "cuda"):
        raise InvalidInputError("instruction_set works on the native backend only.", "instruction_set")
    if device == "cuda":
        if backend == "native":
            raise InvalidInputError("The native backend runs on the CPU, and device is cuda.", "backend")
        if environment.flag("TRITON_INTERPRET"):
            warn_once("TRITON_INTERPRET is set, so the GPU's kernels run on the CPU, very slowly.")
        elif isinstance(found := find_gpu(), str):
            raise InvalidInputError(f"device is cuda, and {found}.", "device")
        return "cuda"
    if device == "auto" and backend != "native" and not args.instruction_set:
        if isinstance(found := find_gpu(), Gpu):
            return "cuda"
        logger.info("Using the CPU, since %s.", found)
    for name in ("gpu_memory_utilization", "enforce_eager"):
        if getattr(args, name) not in (None, getattr(EngineArgs, name)):
            warn_once(f"{name} is ignored: it has no meaning on a CPU.")
    if backend == "torch" and args.quantization in ONLINE_QUANTIZATIONS:
        message = f"On a CPU, quantization={args.quantization} works on the native backend only."
        raise InvalidInputError(message, "quantization")
    return "torch" if backend == "torch" else "native"


def cache_bits(args: EngineArgs, backend: BackendName) -> int:
    """The size of a cached key or value. Any of vLLM's compressed types gets int8, the only such type here."""
    name = checks.text("kv_cache_dtype", args.kv_cache_dtype or "auto")
    if not (name in ("auto", "float16", "bfloat16") or name.startswith(_COMPRESSED_CACHES)):
        checks.refuse("kv_cache_dtype", "auto or int8", name)
    bits = 8 if name.startswith(_COMPRESSED_CACHES) else 16
    if bits == 16 and name != "auto" and backend != "native":
        warn_once(f"kv_cache_dtype={name} is ignored: the KV cache has the type that `dtype` gives the model.")
    elif name not in ("auto", "int8", "int8_per_token_head"):
        warn_once(f"kv_cache_dtype={name} runs as int{bits}, with a scale for each token and head.")
    return bits


def asked_dtype(args: EngineArgs) -> str:
    return _DTYPES[checks.one_of("dtype", str(args.dtype or "auto").removeprefix("torch."), tuple(_DTYPES))]


def choose_dtype(asked: str, backend: BackendName, *, stored: object, overflows_float16: bool) -> str:
    """Chooses the dtype to compute in. `stored` is the dtype in the model's config."""
    if backend == "native":
        if asked != "auto":
            warn_once(
                f"dtype={asked} is ignored: the native kernels store weights in 12 bits with a scale. "
                "backend='torch' honours it."
            )
        return asked
    wide = "bfloat16" if backend == "cuda" else "float32"  # most processors compute float32 faster than 16 bits
    if asked == "float16" and overflows_float16:
        warn_once(f"This model's activations overflow float16, so it runs in {wide}.")
        return wide
    if asked != "auto":
        return asked
    return "float16" if backend == "cuda" and stored == "float16" and not overflows_float16 else wide


def find_gpu() -> Gpu | str:
    """Returns the GPU that an engine would use, or the reason why there is none."""
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", gpu_probe.__file__], capture_output=True, timeout=_PROBE_TIMEOUT_S
        )
        gpu = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return "the NVIDIA driver did not answer"
    if "problem" in gpu:
        return str(gpu["problem"])
    if gpu["capability"] < _OLDEST_CAPABILITY:
        return "the {} has compute capability {}.{}, and 8.0 is needed".format(gpu["name"], *gpu["capability"])
    # importlib.util.find_spec would look in sys.modules, where the `outlast` command blocks torch.
    torch, needs = importlib.machinery.PathFinder.find_spec("torch"), f"the {gpu['name']} needs"
    if not (torch and torch.origin):
        return f"{needs} PyTorch: install Outlast's `cuda` extra"
    if not (built_for := runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda")):
        return f"{needs} a PyTorch that was built with CUDA, and the installed one was not"
    if int(built_for.partition(".")[0]) > (driver := gpu["cuda"]):
        return f"the driver has CUDA {driver} and PyTorch needs {built_for}: install its build for CUDA {driver}"
    if not ((triton := importlib.machinery.PathFinder.find_spec("triton")) and triton.origin):
        return f"{needs} Triton: install Outlast's `cuda` extra"
    for name, source in (("PyTorch", Path(torch.origin).with_name("version.py")), ("Triton", Path(triton.origin))):
        found = re.search(r"__version__ = ['\"](\d+)\.(\d+)", source.read_text())
        if found and tuple(map(int, found.groups())) < (oldest := _OLDEST_VERSIONS[name]):
            return "{} {} {}.{} or later, and {}.{} is installed".format(needs, name, *oldest, *found.groups())
    return f"{needs} {gpu['lacks']}" if gpu["lacks"] else Gpu(gpu["name"], gpu["memory_bytes"], gpu["count"])
