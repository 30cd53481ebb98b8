"""Runs the tests and benchmarks that need a GPU, in parts of under ten minutes, the most telling first.

python -m benchmarks.gpu [PART ...] [--results FILE] [--rehearse]

All output is appended to the results file as it comes. A command that fails or runs out of time does not stop the rest.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

from outlast.api.resolving.gpu_probe import probe
from outlast.common.machine import usable_cores

PARTS = {
    "first-light": "doctor; each kernel against its twin at published widths; then restarts and planted crashes",
    "speed": "Llama-3.1-8B's shapes against the floor, and the pause after a worker's death",
    "gptq": "Gemma-2-9B in GPTQ within 24 GB: two questions with a pause, and its speed against bfloat16",
    "images": "Qwen2-VL-7B within 24 GB: 49,443 images at once",
    "kernels": "every kernel, format and dtype against its twin, and every planted fault",
    "models": "every family against transformers",
}
_DISTURBING = "ends_its_worker or outlives or streams_continue or always_faults"  # these hang or crash on purpose
_MAX_PROCESSES = 8  # with small models, which fit a GPU of 24 GB
_WIDE_BYTES = 10 << 30  # for a process at published widths: an embedding table, the twins in float32, and a cache


def commands(part: str, *, rehearsal: bool) -> list[list[str]]:
    def tests(files: str, *options: str) -> list[str]:
        where = ["-m", "not exhaustive"] if rehearsal else ["--gpu"]
        paths = [f"tests/cuda/test_{name}.py" for name in files.split()]
        return ["pytest", *where, "-v", "--tb=short", "--disable-warnings", *options, *paths]

    def measure(*names: str) -> list[list[str]]:
        return [["benchmarks.gpu.measure", name, *["--rehearse"] * rehearsal] for name in names]

    def processes(most: int) -> list[str]:
        return ["--numprocesses", str(0 if rehearsal else min(usable_cores(), most))]

    at_once, wide = processes(_MAX_PROCESSES), processes(probe().get("memory_bytes", 0) // _WIDE_BYTES)
    return {
        "first-light": [
            ["outlast", "doctor"],
            tests("published_widths", *wide, "-rP"),
            tests("kept_memory survival self_check", "-k", _DISTURBING),
        ],
        "speed": measure("llama", "restart", "peer"),
        "gptq": measure("gemma"),
        "images": measure("qwen"),
        "kernels": [
            tests("kernels sampling graphs layer_kinds int8_cache formats", *at_once),
            tests("kept_memory self_check", *at_once, "-k", f"not ({_DISTURBING})"),
        ],
        # A GGUF file is written by llama.cpp's converter, which is not carried along. `kernels` has every block type.
        "models": [tests("models fallback", *at_once, "-k", "not gguf", "tests/pooling/test_gpu.py")],
    }[part]


def say(line: str, results: TextIO) -> None:
    for file in (sys.stdout, results):
        print(line, file=file, flush=True)


def run(words: list[str], deadline: float, results: TextIO) -> str:
    """Runs a Python module, and returns how it ended."""
    if (left_s := deadline - time.monotonic()) <= 0:
        return "NOT RUN, for lack of time"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen([sys.executable, "-u", "-m", *words], start_new_session=True, **pipes) as process:

        def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (timer := threading.Timer(left_s, end)).start()
        try:
            for line in process.stdout:
                say(line.rstrip(), results)
            status = process.wait()
        finally:
            timer.cancel()
            end()
    return "passed" if status == 0 else "OUT OF TIME" if time.monotonic() > deadline else f"FAILED with status {status}"


def main() -> None:
    listed = "\n".join(f"  {name:13}{what}" for name, what in PARTS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-results.txt"))
    parser.add_argument("--minutes", type=float, default=9.3, help="for each part")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU, whose figures mean nothing")
    options, outcomes = parser.parse_args(), []
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}. The parts are {', '.join(PARTS)}")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a") as results:
        for part in options.parts or PARTS:
            deadline = time.monotonic() + 60 * options.minutes
            for words in commands(part, rehearsal=options.rehearse):
                say(f"\n==== {part}: {' '.join(words)}", results)
                start, outcome = time.monotonic(), run(words, deadline, results)
                outcomes.append(outcome)
                say(f"==== {part}: {outcome}, after {time.monotonic() - start:.0f} s", results)
        say(f"\n{outcomes.count('passed')} of {len(outcomes)} commands passed. See {options.results}.", results)
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
