"""Measures how speculative decoding, a concurrent long prefill and a busy CPU core affect a stream.

python -m benchmarks.one_stream [FLAGS OF outlast serve]
"""

import asyncio
import itertools
import os
import random
import statistics
import subprocess
import sys
import time

import httpx

from benchmarks.launch import Server, launch
from benchmarks.workloads import WORKLOADS, Workload, complete, tokens_per_second
from tests.support import PROSE

PASSAGE = "\n".join(PROSE.splitlines()[:3])
TASKS = {
    "an edit": f"Repeat this text word for word, but write 'a' for each 'the'.\n\n{PASSAGE}",
    "a story": "Write a story about a lighthouse keeper.",
}
SHORT_SINGLE = Workload(1, 1, (32, 32), (128, 128))
ROUNDS = 3


def answer(server: Server, task: str, seed: int) -> tuple[float, str]:
    """Returns the request's duration, including prefill, and its text."""
    body = {"messages": [{"role": "user", "content": task}], "max_tokens": 200, "cache_salt": str(seed)}
    body |= {"temperature": 0 if PASSAGE in task else 0.8, "top_p": 0.95, "seed": seed}
    start, reply = time.perf_counter(), httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=None)
    return time.perf_counter() - start, reply.json()["choices"][0]["message"]["content"]


def report_speculation(on: Server, off: Server) -> None:
    for name, task in TASKS.items():
        pairs = [(answer(on, task, seed), answer(off, task, seed)) for seed in range(ROUNDS)]
        gain = statistics.median(slow / fast for (fast, _), (slow, _) in pairs)
        same = all(ours == theirs for (_, ours), (_, theirs) in pairs)
        print(f"speculation on {name}: {gain:.2f} times as fast, {'the same' if same else 'ANOTHER'} text")
    gains = [rate(on) / rate(off) for _ in range(ROUNDS)]
    print(f"speculation on random prompts: {statistics.median(gains):.2f} times as fast")


def rate(server: Server) -> float:
    return asyncio.run(tokens_per_second(server.url, SHORT_SINGLE))


def report_busy_core(server: Server) -> None:
    shares = []
    for _ in range(ROUNDS):
        quiet = rate(server)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                os.sched_setaffinity(busy.pid, [min(os.sched_getaffinity(0))])
                shares.append(rate(server) / quiet)
            finally:
                busy.kill()
    print(f"with a busy process on one core: {statistics.median(shares):.0%} of the rate")


async def report_gaps(server: Server) -> None:
    async with httpx.AsyncClient(base_url=server.url, timeout=None) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        streams = [asyncio.create_task(complete(client, model, [300 + n] * 32, 100)) for n in range(4)]
        await asyncio.sleep(1)
        await complete(client, model, *WORKLOADS["prefill"].jobs(random.Random())[0])
        gaps = [later - earlier for each in streams for earlier, later in itertools.pairwise(await each)]
    print(f"the longest gap in four streams, while 2,000 tokens are admitted: {max(gaps):.2f} s")


def main() -> None:
    with launch(*sys.argv[1:]) as on, launch(*sys.argv[1:], "--no-speculation") as off:
        report_speculation(on, off)
        report_busy_core(off)
        asyncio.run(report_gaps(off))


if __name__ == "__main__":
    main()
