"""The workloads, and a client that sends them to any OpenAI-compatible server."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Literal

import httpx

from benchmarks.launch import SILENCE_S


@dataclass(frozen=True)
class Workload:
    streams: int
    requests: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    shared_tokens: int = 0
    counts: Literal["output", "prompt", "both"] = "output"  # "both" times prefill and decode apart
    seed: int | None = None  # with None, each run has new prompts, which no prefix cache knows

    def jobs(self, fresh: random.Random) -> list[tuple[list[int], int]]:
        """Returns (prompt, max_tokens) pairs with fixed lengths and new tokens, so only the shared part is cached."""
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
    "prefill": Workload(1, 3, (2000, 2000), (1, 1), counts="prompt"),
    "chat": Workload(16, 32, (64, 192), (64, 192)),
    "prefix": Workload(16, 32, (16, 48), (32, 64), shared_tokens=1024),
    "long": Workload(1, 1, (8000, 8000), (128, 128), counts="both"),
    "agent": Workload(1, 1, (16000, 16000), (128, 128), counts="both"),
}
WARM_UP = Workload(2, 2, (16, 48), (4, 4))


async def complete(
    client: httpx.AsyncClient, model: str, prompt: list[int], max_tokens: int, **fields: object
) -> list[float]:
    """Streams one completion, and returns the arrival time of each chunk."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
    body |= {"temperature": 0.8, "top_p": 0.95, "stream": True, "stream_options": {"include_usage": True}}
    async with client.stream("POST", "/v1/completions", json=body) as reply:
        lines = [(line, time.perf_counter()) async for line in reply.aiter_lines() if line.startswith("data: {")]
    usage = json.loads(lines[-1][0].removeprefix("data: ")).get("usage") if lines else None
    if not usage or usage["completion_tokens"] != max_tokens:
        raise SystemExit(f"{client.base_url} gave status {reply.status_code} and {usage} for {max_tokens} tokens")
    return [arrival for _, arrival in lines]


async def tokens_per_second(url: str, workload: Workload, **fields: object) -> float:
    return (await rates(url, workload, **fields))[workload.counts]


async def rates(url: str, workload: Workload, **fields: object) -> dict[str, float]:
    """Tokens a second, under "prompt", "output" or both."""
    jobs = workload.jobs(random.Random(workload.seed))
    limits = httpx.Limits(max_connections=workload.streams, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=SILENCE_S, limits=limits) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        remaining = iter(jobs)

        if workload.counts == "both":
            [(prompt, output)], start = jobs, time.perf_counter()
            first, *_, last = await complete(client, model, prompt, output, **fields)
            return {"prompt": len(prompt) / (first - start), "output": (output - 1) / (last - first)}

        async def stream() -> None:
            for job in remaining:
                await complete(client, model, *job, **fields)

        start = time.perf_counter()
        await asyncio.gather(*(stream() for _ in range(workload.streams)))
        seconds = time.perf_counter() - start
    counted = sum(len(prompt) if workload.counts == "prompt" else output for prompt, output in jobs)
    return {workload.counts: counted / seconds}
