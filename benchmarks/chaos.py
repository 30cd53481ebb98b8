"""Sends real signals to the worker of a real server under load, and compares every answer with a fault-free run.

The KV cache is too small for the load, so faults coincide with preemptions. A pause is measured from the signal until
every stream that was generating has its next token. After SIGSTOP, that includes the stall timeout.
Then it does the same to random ranks of a tensor-parallel group, where only the tokens must be the same.
Then it kills whole servers, as server_kills.py describes.
"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict

import httpx
import psutil

from benchmarks import server_kills
from benchmarks.launch import Server, launch

SIGNALS = [signal.SIGKILL] * 5 + [signal.SIGSEGV] * 2 + [signal.SIGTERM, signal.SIGABRT, signal.SIGSTOP]
STREAMS = 8
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95},
    {"temperature": 1.0, "n": 2, "stop": [" of the", "ing to"]},
    {"temperature": 0.7, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
]


def make_jobs(rng: random.Random) -> list[dict]:
    shared = rng.choices(range(300, 30000), k=48)
    common = {"logprobs": 1, "ignore_eos": True, "stream": True, "return_tokens_as_token_ids": True}
    return [
        {"prompt": shared + rng.choices(range(300, 30000), k=rng.randint(4, 60)), "max_tokens": rng.randint(40, 120)}
        | {"seed": seed, **common, **SETTINGS[seed % len(SETTINGS)]}
        for seed in range(16)
    ]


class Chaos:
    def __init__(self, server: Server, client: httpx.AsyncClient, seed: int, ranks: int) -> None:
        self.server, self.client, self.rng, self.ranks = server, client, random.Random(seed), ranks
        self.jobs = make_jobs(self.rng)
        if ranks > 1:  # a sample could fall the other way, and the best token all but never does
            self.jobs = [job | {"temperature": 0, "n": 1, "max_tokens": 24} for job in self.jobs[:4]]
        self.last_token_at: dict[object, float] = {}  # one entry per open stream
        self.counts: Counter[str] = Counter()
        self.pauses: defaultdict[str, list[float]] = defaultdict(list)
        self.storming = True

    async def answer(self, job: dict) -> dict | None:
        """Returns each choice's text, logprobs and finish reason, or None if the request was lost."""
        choices, key, done = defaultdict(lambda: ["", [], None]), object(), False
        with contextlib.suppress(httpx.HTTPError, KeyError):  # an error event has no choices
            async with self.client.stream("POST", "/v1/completions", json=job) as reply:
                async for line in reply.aiter_lines():
                    done |= line == "data: [DONE]"
                    if line.startswith("data: {"):
                        [part] = json.loads(line[6:])["choices"]
                        choice = choices[part["index"]]
                        choice[0] += part["text"]
                        choice[1] += part["logprobs"]["top_logprobs" if self.ranks == 1 else "tokens"]
                        choice[2] = part["finish_reason"]
                        self.last_token_at[key] = time.monotonic()
        self.last_token_at.pop(key, None)
        return choices if done else None

    async def load(self, expected: list[dict | None]) -> None:
        while self.storming:
            index = self.rng.randrange(len(self.jobs))
            got = await self.answer(self.jobs[index])
            self.counts["lost" if got is None else "equal" if got == expected[index] else "changed"] += 1

    def workers(self) -> list[psutil.Process]:
        return self.server.process.children()  # no job has a grammar, so there is no other child

    async def strike(self, number: signal.Signals) -> None:
        group, struck_at = self.workers(), time.monotonic()
        generating = [key for key, at in self.last_token_at.items() if struck_at - at < 0.2]
        (self.rng.choice(group) if self.ranks > 1 else group[0]).send_signal(number)
        while any(rank.is_running() for rank in group) or len(self.workers()) < self.ranks:
            await asyncio.sleep(0.005)
        replaced_at = time.monotonic()
        if self.rng.random() < 0.15:  # send the next signal during the restart
            return await asyncio.sleep(self.rng.uniform(0, 0.3))
        while any(self.last_token_at.get(key, replaced_at) < replaced_at for key in generating):
            await asyncio.sleep(0.005)
        if generating:
            self.pauses["stop" if number == signal.SIGSTOP else "death"].append(time.monotonic() - struck_at)
        self.counts[f"health {(await self.client.get('/health')).status_code}"] += 1
        await asyncio.sleep(self.rng.uniform(0.3, 1.5))
        return None

    def report_resources(self, faults: int) -> None:
        family = [self.server.process, self.server.worker()]
        megabytes = [f"{process.memory_info().rss / 1e6:.0f}" for process in family]
        descriptors = [str(process.num_fds()) for process in family]
        print(f"{faults:4} faults: server/worker hold {'/'.join(megabytes)} MB, {'/'.join(descriptors)} descriptors")

    async def run(self, faults: int) -> bool:
        expected = [await self.answer(job) for job in self.jobs]
        streams = [asyncio.create_task(self.load(expected)) for _ in range(STREAMS)]
        await asyncio.sleep(3)
        for struck in range(faults):
            if struck % 25 == 0:
                self.report_resources(struck)
            await self.strike(self.rng.choice(SIGNALS))
        self.storming = False
        await asyncio.gather(*streams)
        self.report_resources(faults)

        metrics = self.server.metrics()
        print(f"faults survived: {metrics['outlast:worker_restarts_total']:.0f} of {faults}")
        print(f"preemptions: {metrics['vllm:num_preemptions_total']:.0f}")
        for name in sorted({"equal", "lost", "changed", *self.counts}):
            print(f"{name}: {self.counts[name]}")
        for kind, pauses in self.pauses.items():
            print(f"pause after a {kind}: median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s")
        return all(expected) and not self.counts["lost"] + self.counts["changed"]


async def run(server: Server, faults: int, seed: int, ranks: int = 1) -> bool:
    async with httpx.AsyncClient(base_url=server.url, timeout=60 * ranks) as client:
        return await Chaos(server, client, seed, ranks).run(faults)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="signals to the worker")
    parser.add_argument("--rank-faults", type=int, default=30, help="signals to the ranks of a group")
    parser.add_argument("--server-kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    passed = []
    if options.faults:
        flags = "--stall-timeout=2", "--kv-cache-memory-bytes=16M"
        with launch("HuggingFaceTB/SmolLM2-135M-Instruct", *flags) as server:
            passed.append(asyncio.run(run(server, options.faults, options.seed)))
    if options.rank_faults:
        flags = "--stall-timeout=5", "--backend=torch", "--tensor-parallel-size=3"
        with launch("HuggingFaceTB/SmolLM2-135M-Instruct", *flags) as server:
            passed.append(asyncio.run(run(server, options.rank_faults, options.seed, ranks=3)))
    if options.server_kills:
        passed.append(asyncio.run(server_kills.run(options.server_kills, options.seed)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
