"""Llama-3.1-8B's shapes, against the GPU's floor in the same run.

A step's floor is the time of its weight matmuls alone in one CUDA graph, plus its KV bytes at copy bandwidth. The
largest batch needs 40 GB, and is skipped on a smaller GPU.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

from benchmarks.gpu.bench import CONTEXT, DECODED, Bench, decode_rate, generating_s, params, prompts, report, started
from benchmarks.random_checkpoints import CONFIGS
from outlast import LLM
from tests.support import faults

DECODE_GOALS, PREFILL_GOALS = {1: 0.88, 64: 0.8, 256: 0.8}, {512: 0.8, 8000: 0.7}
STEP_TOKENS, PAUSE_GOAL_S = 4096, 3


def _batches(bench: Bench) -> list[int]:
    return [*DECODE_GOALS][: 2 + (bench.total_bytes > 40e9)]


def llama(bench: Bench) -> None:
    config, step = bench.config(CONFIGS["llama"]().to_dict()), bench.scaled(STEP_TOKENS)
    decodes = [(rows, rows, rows * CONTEXT) for rows in map(bench.scaled, _batches(bench))]
    prefills = [(rows := max(length, step), rows // length, rows) for length in map(bench.scaled, PREFILL_GOALS)]
    floors = iter(bench.floors(config, decodes + prefills))

    def compare(work: str, rate: float, rows: int, goal: float) -> None:
        share = rate * next(floors) / rows
        report(work, f"{rate:,.0f} tokens/s, {share:.0%} of the floor's", f"{goal:.0%}", share >= goal)

    with bench.folder(config) as folder, tempfile.TemporaryDirectory() as verdicts:
        arguments = bench.arguments(max_num_batched_tokens=step, max_model_len=8192)
        with started(folder, "at first", arguments) as llm:
            for batch, (rows, _, _) in zip(_batches(bench), decodes, strict=True):
                compare(f"Decode at batch {batch}", decode_rate(llm, rows), rows, DECODE_GOALS[batch])
            for (length, goal), (rows, _, _) in zip(PREFILL_GOALS.items(), prefills, strict=True):
                count, tokens = 65536 // length, bench.scaled(length)
                seconds = statistics.median(generating_s(llm, prompts(count, tokens), 1) for _ in range(3))
                compare(f"Prefill of {length:,} tokens", count * tokens / seconds, rows, goal)
        started(folder, "with its kernels and its verdict cached", arguments).shutdown()
        os.environ["XDG_CACHE_HOME"] = verdicts
        started(folder, "with its kernels cached, and a new self-check", arguments).shutdown()


def restart(bench: Bench) -> None:
    """A stream's longest pause when its worker is killed, and when a kernel ruins the worker's CUDA context."""
    config, ruin = bench.config(CONFIGS["llama"]().to_dict()), "segfault" if bench.rehearsal else "device assert"
    with bench.folder(config) as folder:
        (folder / "faults").mkdir()
        os.environ[faults.VARIABLE] = str(folder / "faults")
        sys.path.insert(0, str(faults.INJECTION))
        with started(folder, "at first", bench.arguments(max_model_len=32768)) as llm:
            for context in (CONTEXT, bench.scaled(32000)):
                for name, action in (("SIGKILL", "SIGKILL"), ("a ruined context", ruin)):
                    faults.Faults(folder / "faults").add(action, position=context + 20)
                    pause_s, work = _longest_pause_s(llm, context), f"After {name}, at {context:,}"
                    report(work, f"a pause of {pause_s:.1f} s", f"under {PAUSE_GOAL_S} s", pause_s < PAUSE_GOAL_S)
            assert sum(llm.stats().restarts.values()) == 4, llm.stats().restarts


def _longest_pause_s(llm: LLM, context: int) -> float:
    return max(np.diff([time.perf_counter() for _ in llm.stream(*prompts(1, context), params(40))]))


def peer(bench: Bench) -> None:
    """transformers, with its own random weights."""
    with bench.gpu.place:
        described = transformers.AutoConfig.for_model(**bench.config(CONFIGS["llama"]().to_dict()))
        model = transformers.AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).eval()
    length = bench.scaled(CONTEXT - DECODED // 2)

    def generating_s(sequences: int, tokens: int) -> float:
        ids = torch.randint(10, 1000, (sequences, length), device=bench.gpu.place)
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": True, "top_k": None}
        return bench.seconds(lambda: model.generate(ids, pad_token_id=0, **options), 1)

    print(f"  transformers prefills {8 * length / generating_s(8, 1):,.0f} tokens/s")
    for rows in map(bench.scaled, _batches(bench)):
        with contextlib.suppress(torch.OutOfMemoryError):
            rate = rows * DECODED / (generating_s(rows, 1 + DECODED) - generating_s(rows, 1))
            print(f"  transformers decodes {rate:,.0f} tokens/s at batch {rows}")
