"""Measures Llama-3.1-8B in bfloat16, Gemma-2-9B in 4-bit GPTQ and gpt-oss-20b in MXFP4, with random weights.

python -m benchmarks.full_size FOLDER [--only llama] [--instruction-set avx2]

It needs 24 GB of memory and 37 GB of disk.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks import ceilings
from benchmarks.launch import launch
from outlast import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineArgs, SamplingParams
from outlast.api.resolving import settings
from outlast.models.registry import describe

LLAMA_EMBEDDING_SHARE = 128256 * 4096 / 8_030_261_248  # of all weights; decode reads only one embedding row
KILL_AFTER_TOKENS = 40


def cold_read_s(folder: Path) -> float:
    """Times reading the checkpoint from disk, evicting it from the page cache before and after."""
    buffer, seconds = bytearray(16 << 20), 0.0
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            while file.readinto(buffer):
                pass
            seconds += time.perf_counter() - start
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds


def mapped_bytes(worker: psutil.Process, name: str) -> int:
    return sum(region.rss for region in worker.memory_maps() if f"memfd:outlast-{name}" in region.path)


def peak_bytes(*processes: psutil.Process) -> int:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(1024 * int(status.partition("VmHWM:")[2].split()[0]) for status in statuses)


def report_decode(arrivals: list[float], step_bytes: float, rate_before: float) -> None:
    tokens_per_s = 1 / statistics.median(later - earlier for earlier, later in itertools.pairwise(arrivals))
    ceiling = max(rate_before, ceilings.measure().read)
    print(
        f"  decode: {tokens_per_s:.2f} tokens/s, reading {step_bytes / 1e9:.2f} GB each: "
        f"{tokens_per_s * step_bytes / ceiling:.0%} of the read rate of {ceiling / 1e9:.1f} GB/s"
    )


def report_memory(folder: Path, engine: psutil.Process, worker: psutil.Process) -> None:
    files = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    peak, cache = peak_bytes(engine, worker), mapped_bytes(worker, "cache")
    print(f"  peak memory: {peak / 1e9:.2f} GB with {cache / 1e9:.2f} GB of KV cache in use,", end=" ")
    print(f"and the rest is {(peak - cache) / files:.2f} times the checkpoint's {files / 1e9:.2f} GB")


def words(count: int, first: int = 1000) -> str:
    return " ".join(f"w{first + index}" for index in range(count))


def serve_llama(folder: Path, instruction_set: str | None) -> None:
    """Starts the server with vLLM's own command, and streams one chat of 31 prompt tokens with no max_tokens."""
    disk_s, rate = cold_read_s(folder), ceilings.measure().read
    flags = ["--served-model-name", "Meta-Llama-3.1-8B-Instruct", "--model", folder, "--max-model-len", 32768]
    flags += ["--instruction-set", instruction_set] if instruction_set else []
    command = ("run", "python3", "-m", "vllm.entrypoints.openai.api_server")
    start = time.perf_counter()
    with launch(*flags, command=command, env=os.environ | {"VLLM_CPU_KVCACHE_SPACE": "4"}, log=None) as server:
        httpx.get(f"{server.url}/v1/models").raise_for_status()
        print(f"  ready after {time.perf_counter() - start:.1f} s; the disk alone takes {disk_s:.1f} s")
        messages = [{"role": "system", "content": words(8)}, {"role": "user", "content": words(20)}]
        body, arrivals, start = {"messages": messages, "stream": True}, [], time.perf_counter()
        with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, timeout=600) as reply:
            for _ in (line for line in reply.iter_lines() if line.startswith("data:") and '"role"' not in line):
                arrivals.append(time.perf_counter())
                if len(arrivals) == KILL_AFTER_TOKENS:
                    step_bytes = mapped_bytes(server.worker(), "weights") * (1 - LLAMA_EMBEDDING_SHARE)
                    report_memory(folder, server.process, server.worker())
                    server.worker().kill()
                elif len(arrivals) > KILL_AFTER_TOKENS + 2:
                    break
        print(f"  first token after {arrivals[0] - start:.1f} s")
        print(f"  a killed worker paused the stream for {max(np.diff(arrivals)):.1f} s")
        time.sleep(2)  # lets the running step finish
        report_decode(arrivals[:KILL_AFTER_TOKENS], step_bytes, rate)


async def ask_gemma(folder: Path, instruction_set: str | None) -> None:
    """Generates 200 tokens from a 927-token prompt, then asks a second question after an idle minute."""
    import torch

    async def ask(prompt: str, max_tokens: int, kill_after: int | None = None) -> list[float]:
        arrivals = []
        async for _ in engine.generate(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True), "request"):
            arrivals.append(time.perf_counter())
            if len(arrivals) == kill_after:
                psutil.Process(engine.stats().worker_pid).kill()
        return arrivals[:max_tokens]

    disk_s, rate = cold_read_s(folder), ceilings.measure().read
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS, which the measurements above raised
    args = AsyncEngineArgs(
        model=str(folder),
        disable_log_requests=True,
        disable_log_stats=True,
        trust_remote_code=True,
        gpu_memory_utilization=0.9,
        dtype=torch.float16,
        quantization="gptq",
        load_format="auto",
        instruction_set=instruction_set,
    )
    start = time.perf_counter()
    with AsyncLLMEngine.from_engine_args(args) as engine:
        print(f"  ready after {time.perf_counter() - start:.1f} s; the disk alone takes {disk_s:.1f} s")
        start, arrivals = time.perf_counter(), await ask(words(927), 200)
        print(f"  first token after {arrivals[0] - start:.1f} s")
        worker = psutil.Process(engine.stats().worker_pid)
        report_memory(folder, psutil.Process(), worker)
        report_decode(arrivals, mapped_bytes(worker, "weights"), rate)
        time.sleep(65)  # longer than the stall timeout, with the loop blocked
        arrivals = await ask(f"{words(927)} {words(30, 5000)}", 2 * KILL_AFTER_TOKENS, KILL_AFTER_TOKENS)
        print(f"  a killed worker paused the second answer for {max(np.diff(arrivals)):.1f} s")


def ask_gpt_oss(folder: Path, instruction_set: str | None) -> None:
    """Generates 100 tokens from a 512-token prompt."""
    disk_s, rate = cold_read_s(folder), ceilings.measure().read
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    with LLM(folder, speculation=False, instruction_set=instruction_set) as llm:
        print(f"  ready after {time.perf_counter() - start:.1f} s; the disk alone takes {disk_s:.1f} s")
        start, arrivals = time.perf_counter(), []
        for _ in llm.stream(words(512), SamplingParams(max_tokens=100, ignore_eos=True)):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 90:
                report_memory(folder, psutil.Process(), worker := psutil.Process(llm.stats().worker_pid))
                worker.kill()
        print(f"  first token after {arrivals[0] - start:.1f} s")
        print(f"  a killed worker paused the stream for {max(np.diff(arrivals)):.1f} s")
    _, model = describe(settings.resolve(EngineArgs(folder)).files.source)
    dense = sum(matrix.size for matrix in model.dense_matrices())
    routed = sum(matrix.size for matrix in model.active_matrices()) - dense
    report_decode(arrivals[:90], (12.25 * (dense + model.head.size) + 4.25 * routed) / 8, rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoints are written, unless they are there")
    parser.add_argument("--only", choices=("llama", "gemma", "gpt-oss"))
    parser.add_argument("--instruction-set")
    options = parser.parse_args()
    for name in [options.only] if options.only else ["llama", "gemma", "gpt-oss"]:
        folder = options.folder / name
        if not (folder / "config.json").exists():
            subprocess.run([sys.executable, "-m", "benchmarks.random_checkpoints", name, folder], check=True)
        print(name)
        if name == "llama":
            serve_llama(folder, options.instruction_set)
        elif name == "gpt-oss":
            ask_gpt_oss(folder, options.instruction_set)
        else:
            asyncio.run(ask_gemma(folder, options.instruction_set))


if __name__ == "__main__":
    main()
