"""Measures the speedup from one single-core replica to two, and the latency that Ray adds to a request.

python -m benchmarks.replicas [--model MODEL] [--rounds N]
"""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace

import httpx

from benchmarks.launch import launch
from benchmarks.workloads import WARM_UP, WORKLOADS, tokens_per_second

SETUPS = {  # (threads, replicas)
    "no Ray, 1 core": (1, 0),
    "1 replica": (1, 1),
    "2 replicas": (1, 2),
    "no Ray, 2 cores": (2, 0),
}
COMMON = ("--no-speculation", "--disable-uvicorn-access-log", "--disable-log-stats", "--kv-cache-memory-bytes=1G")


def shortest_request_ms(url: str) -> float:
    with httpx.Client(base_url=url) as client:

        def once() -> float:
            start = time.perf_counter()
            client.post("/v1/completions", json={"prompt": [500], "max_tokens": 1}).raise_for_status()
            return 1000 * (time.perf_counter() - start)

        return statistics.median(once() for _ in range(50))


def measure(url: str, cores: int) -> dict[str, float]:
    """Measures throughput and latency, with the `chat` workload multiplied by the number of cores."""
    chat = replace(WORKLOADS["chat"], streams=16 * cores, requests=32 * cores)
    workloads = {"single": replace(WORKLOADS["single"], requests=1), "chat": chat}
    rates = {f"{name}, tokens/s": asyncio.run(tokens_per_second(url, each)) for name, each in workloads.items()}
    return rates | {"one token, ms": shortest_request_ms(url)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in SETUPS}
    for _ in range(options.rounds):
        for name, (threads, replicas) in SETUPS.items():
            flags = [f"--num-threads={threads}", *[f"--replicas={replicas}"] * bool(replicas)]
            # Only one setup runs at a time, since even an idle Ray cluster uses CPU.
            with launch(options.model, *flags, *COMMON) as server:
                asyncio.run(tokens_per_second(server.url, WARM_UP))
                rounds[name].append(measure(server.url, max(threads, replicas)))
                server.process.terminate()
                server.process.wait()
    for name, results in rounds.items():
        figures = (f"{what}: {statistics.median(each[what] for each in results):.1f}" for what in results[0])
        print(f"{name:17}{'; '.join(figures)}")


if __name__ == "__main__":
    main()
