"""Starts llama.cpp's and ik_llama.cpp's servers, with each set of flags that may be their best for a workload."""

import contextlib
import subprocess
import time
from collections.abc import Iterator

import httpx

from benchmarks.launch import free_port
from benchmarks.workloads import Workload
from outlast.common.machine import usable_cores
from outlast.common.sizes import round_up


def llama_cpp_flags(has_experts: bool) -> list[str]:
    """Checkpoints of a recurrent state would cut a prompt into more batches."""
    return ["-fa on --no-kv-unified --ctx-checkpoints 0" + " -ub 2048" * has_experts]


def ik_llama_cpp_flags(is_quantized: bool, has_experts: bool, cache_bits: int) -> list[str]:
    """Weights are either repacked at load, or converted for each large batch. Either can win, so both are run.

    Its defaults are its fastest form of latent attention (-mla 3) and fused experts. -amb runs attention uncut.
    """
    if not is_quantized:
        return ["-rtr"]
    cache = "-ctk q8_0" + " -ctv q8_0" * (cache_bits == 8)
    return [f"{cache} -rtr" + " -ub 2048 -amb 2048 -muge" * has_experts, f"{cache} --no-mmap -ub 2048 -amb 2048"]


def draft_flags(peer: str, file: str, tokens: int) -> str:
    if peer == "llama.cpp":
        return f"-fa on -md {file} --spec-type draft-simple --spec-draft-n-max {tokens}"
    return f"-rtr --jinja -md {file} --spec-type draft:n_max={tokens},p_min=0"


@contextlib.contextmanager
def serving(program: str, file: str, flags: str, workload: Workload) -> Iterator[str]:
    """Yields the URL of a `llama-server` that has a slot for each of the workload's streams."""
    port, slot_tokens = free_port(), workload.shared_tokens + workload.prompt_tokens[1] + workload.output_tokens[1] + 1
    context = workload.streams * round_up(slot_tokens, 256)
    sizes = f"-t {usable_cores()} -np {workload.streams} -c {context} --cache-ram 0 --host 127.0.0.1 --port {port}"
    words = [program, "-m", file, *flags.split(), *sizes.split()]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} exited with status {process.returncode}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _is_ready(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False
