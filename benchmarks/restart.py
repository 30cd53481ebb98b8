"""Measures what a state folder saves after a restart, and what it costs while serving.

python -m benchmarks.restart prefix|writing|weights [--rounds N] [--folder PARENT] [flags of `outlast serve`]

prefix: the time to the first token of a long prompt, cold and then after SIGKILL and a new start.
writing: the `chat` workload on two servers in turn, of which one has a state folder.
weights: the time until the server listens, without a state folder's packed weights and with them.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.launch import SILENCE_S, Server, launch
from benchmarks.workloads import WARM_UP, WORKLOADS, tokens_per_second

PROMPT_TOKENS = 7500
_QUIET_S = 2.5  # without a write, after which a server has written all that it will


def cached_files(state: Path, kind: str) -> list[Path]:
    return sorted(state.glob(f"caches/{kind}/*/*"))


def await_writes(state: Path) -> None:
    seen = None
    while seen != (seen := cached_files(state, "*")) or any(path.name == "unfinished" for path in seen):
        time.sleep(_QUIET_S)


def set_page_cache(paths: list[Path], *, is_warm: bool) -> None:
    for path in paths:
        with path.open("rb", buffering=0) as file:
            os.fsync(file)
            if not is_warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while is_warm and file.read(1 << 24):
                pass


def first_token(server: Server, prompt: list[int]) -> tuple[float, object]:
    """The seconds to one token, and its logprobs."""
    with httpx.Client(base_url=server.url, timeout=SILENCE_S) as client:
        body = {"model": client.get("/v1/models").json()["data"][0]["id"], "prompt": prompt, "max_tokens": 1}
        start = time.perf_counter()
        reply = client.post("/v1/completions", json=body | {"temperature": 0, "logprobs": 5}).raise_for_status()
        return time.perf_counter() - start, reply.json()["choices"]


def prefix(flags: list[str], state: Path, rounds: int) -> None:
    prompt = random.Random(0).choices(range(300, 30000), k=PROMPT_TOKENS)
    with launch(*flags, "--state-dir", state) as server:
        await_writes(state)
        cold_s, expected = first_token(server, prompt)
        await_writes(state)
    blocks = cached_files(state, "blocks")
    print(f"cold: {cold_s:.2f} s, and {sum(path.stat().st_size for path in blocks) / 1e6:.0f} MB of blocks")
    for is_warm in [True, False] * rounds:
        set_page_cache(blocks, is_warm=is_warm)
        with launch(*flags, "--state-dir", state) as server:
            seconds, answer = first_token(server, prompt)
        if answer != expected:
            raise SystemExit(f"The logprobs differ: {expected} and then {answer}")
        print(f"from the {'page cache' if is_warm else 'disk'}: {seconds:.2f} s, {cold_s / seconds:.0f} times sooner")


def writing(flags: list[str], state: Path, rounds: int) -> None:
    with launch(*flags) as plain, launch(*flags, "--state-dir", state) as writer:
        for server in (plain, writer):
            asyncio.run(tokens_per_second(server.url, WARM_UP))
        await_writes(state)
        rates: dict[str, list[float]] = {plain.url: [], writer.url: []}
        for number in range(rounds):
            for server in (plain, writer)[:: -1 if number % 2 else 1]:
                os.sync()  # so that neither pays for an earlier run's writes
                rates[server.url].append(asyncio.run(tokens_per_second(server.url, WORKLOADS["chat"])))
            print(f"without: {rates[plain.url][-1]:.1f} tokens/s, with: {rates[writer.url][-1]:.1f}", flush=True)
        costs = [1 - ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
        print(f"writing costs {statistics.median(costs):.1%} (the median of {rounds} rounds)")


def weights(flags: list[str], state: Path, rounds: int) -> None:
    @contextlib.contextmanager
    def timed_start(name: str) -> Iterator[Server]:
        start = time.perf_counter()
        with launch(*flags, "--state-dir", state) as server:
            print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
            yield server

    with timed_start("from the checkpoint") as server:
        await_writes(state)
        _, expected = first_token(server, [300, 301])
    for is_warm in [True, False] * rounds:
        set_page_cache(cached_files(state, "weights"), is_warm=is_warm)
        with timed_start(f"packed, from the {'page cache' if is_warm else 'disk'}") as server:
            if first_token(server, [300, 301])[1] != expected:
                raise SystemExit("The logprobs differ")


def main() -> None:
    benchmarks = {each.__name__: each for each in (prefix, writing, weights)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--folder", default=".", help="where the state folder is made, and deleted afterwards")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="state-", dir=options.folder) as state:
        benchmarks[options.benchmark]([*flags, "--disable-uvicorn-access-log"], Path(state), options.rounds)


if __name__ == "__main__":
    main()
