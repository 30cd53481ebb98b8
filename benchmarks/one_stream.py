"""Measures how a concurrent long prefill and a busy CPU core affect a stream.

python -m benchmarks.one_stream [FLAGS OF outlast serve]
"""

import asyncio
import itertools
import os
import random
import statistics
import subprocess
import sys

import httpx

from benchmarks.launch import SILENCE_S, Server, launch
from benchmarks.workloads import WORKLOADS, Workload, complete, tokens_per_second

SHORT_SINGLE = Workload(1, 1, (32, 32), (128, 128))
ROUNDS = 3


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
    async with httpx.AsyncClient(base_url=server.url, timeout=SILENCE_S) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        streams = [asyncio.create_task(complete(client, model, [300 + n] * 32, 100)) for n in range(4)]
        await asyncio.sleep(1)
        await complete(client, model, *WORKLOADS["prefill"].jobs(random.Random())[0])
        gaps = [later - earlier for each in streams for earlier, later in itertools.pairwise(await each)]
    print(f"the longest gap in four streams, while 2,000 tokens are admitted: {max(gaps):.2f} s")


def main() -> None:
    with launch(*sys.argv[1:], "--no-speculation") as server:
        report_busy_core(server)
        asyncio.run(report_gaps(server))


if __name__ == "__main__":
    main()
