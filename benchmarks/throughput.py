"""Four workloads over HTTP, against Outlast and against any OpenAI-compatible peers that are already running.

    make bench ARGS="--peer llama.cpp=http://127.0.0.1:8080 -- --quantization int8"

Arguments after `--` go to `outlast serve`. The servers take turns within each round, so that a noisy
minute falls on all of them, and each figure is the median of the rounds.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import httpx

from benchmarks.launch import launch


@dataclass(frozen=True)
class Workload:
    streams: int
    requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    shared_tokens: int = 0
    counts_prompt: bool = False

    def jobs(self, fresh: random.Random) -> list[tuple[list[int], int]]:
        """Lengths are the same in every run. Tokens never are, so that only the shared part can hit a cache."""
        fixed = random.Random(0)
        shared = fresh.choices(range(300, 30000), k=self.shared_tokens)
        return [
            (
                shared + fresh.choices(range(300, 30000), k=fixed.randint(*self.prompt_tokens)),
                fixed.randint(*self.output_tokens),
            )
            for _ in range(self.requests)
        ]


WORKLOADS = {
    "single": Workload(1, 4, (32, 32), (128, 128)),
    "prefill": Workload(1, 3, (2000, 2000), (1, 1), counts_prompt=True),
    "chat": Workload(16, 32, (64, 192), (64, 192)),
    "prefix": Workload(16, 32, (16, 48), (32, 64), shared_tokens=1024),
}
WARM_UP = Workload(4, 4, (16, 48), (8, 8))


async def complete(client: httpx.AsyncClient, model: str, prompt: list[int], max_tokens: int) -> None:
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    body |= {"temperature": 0.8, "top_p": 0.95, "stream": True, "stream_options": {"include_usage": True}}
    async with client.stream("POST", "/v1/completions", json=body) as reply:
        lines = [line async for line in reply.aiter_lines() if line.startswith("data: {")]
    usage = json.loads(lines[-1].removeprefix("data: ")).get("usage") if lines else None
    if not usage or usage["completion_tokens"] != max_tokens:
        raise SystemExit(f"{client.base_url} gave status {reply.status_code} and {usage} for {max_tokens} tokens")


async def tokens_per_second(url: str, workload: Workload) -> float:
    jobs = workload.jobs(random.Random())
    limits = httpx.Limits(max_connections=workload.streams, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        remaining = iter(jobs)

        async def stream() -> None:
            for job in remaining:
                await complete(client, model, *job)

        start = time.perf_counter()
        await asyncio.gather(*(stream() for _ in range(workload.streams)))
        seconds = time.perf_counter() - start
    return sum(len(prompt) if workload.counts_prompt else output for prompt, output in jobs) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("serve", nargs="*", help="arguments of `outlast serve`")
    options = parser.parse_args()
    with launch(*options.serve, "--disable-uvicorn-access-log", "--disable-log-stats", log=None) as server:
        urls = {"Outlast": server.url} | dict(peer.split("=", 1) for peer in options.peer)
        for url in urls.values():
            asyncio.run(tokens_per_second(url, WARM_UP))
        print(f"{'workload':10}{'server':20}{'tokens/s':>10}{'Outlast / it':>14}")
        for name in options.workload or WORKLOADS:
            rounds = [
                [asyncio.run(tokens_per_second(url, WORKLOADS[name])) for url in urls.values()]
                for _ in range(options.rounds)
            ]
            rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
            for server_name, rate in zip(urls, rates, strict=True):
                print(f"{name:10}{server_name:20}{rate:10.1f}{rates[0] / rate:14.2f}", flush=True)


if __name__ == "__main__":
    main()
