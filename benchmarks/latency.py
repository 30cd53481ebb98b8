"""Measures startup time, memory, the pause after a worker restart and latency under floods, on SmolLM2-135M.

Run it in a plain install, without the dev extra, so that startup time and memory are what users see.
"""

import asyncio
import itertools
import json
import statistics
import threading
import time

import httpx
import psutil

from benchmarks.launch import Server, launch
from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def first_answer_s() -> float:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    with httpx.Client(timeout=60) as client:  # made ahead, since it takes 0.1 s to load its certificates
        start = time.perf_counter()
        with launch(MODEL) as server:
            client.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()
            return time.perf_counter() - start


def report_memory(server: Server) -> None:
    regions = [region for process in (server.process, server.worker()) for region in process.memory_maps()]
    weights, cache = (sum(r.rss for r in regions if f"memfd:outlast-{name}" in r.path) for name in ("weights", "cache"))
    rest = sum(region.rss for region in regions) - weights - cache
    print(f"memory: weights {weights / 1e6:.0f} MB, KV cache {cache / 1e6:.0f} MB, all else {rest / 1e6:.0f} MB")


def report_idle_cpu(server: Server) -> None:
    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in (server.process, server.worker()))

    before = cpu_s()
    time.sleep(10)
    print(f"idle: {cpu_s() - before:.2f} s of CPU in 10 s")


def report_pauses(server: Server, context: int) -> None:
    body = {"prompt": list(range(300, 300 + context)), "max_tokens": 120, "ignore_eos": True, "stream": True}
    arrivals = []
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=600) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"]:
                arrivals.append(time.perf_counter())
                if len(arrivals) in (10, 30, 50, 70, 90):
                    server.worker().kill()
    gaps = sorted(later - earlier for earlier, later in itertools.pairwise(arrivals))[-5:]
    print(f"pause after SIGKILL behind {context} tokens: median {gaps[2]:.2f} s, worst {gaps[-1]:.2f} s of 5")


async def post(server: Server, body: dict) -> None:
    """Sends a completion request over a raw socket, so that an HTTP client library does not limit the load."""
    content = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    await reader.read()
    writer.close()


def report_health(server: Server, name: str, bodies: list[dict]) -> None:
    async def flood() -> None:
        await asyncio.gather(*(post(server, body) for body in bodies), return_exceptions=True)

    load = threading.Thread(target=asyncio.run, args=[flood()])
    delays = []
    with httpx.Client(headers={"Connection": "close"}, timeout=60) as client:
        load.start()
        while load.is_alive():
            delays.append(client.get(f"{server.url}/health").raise_for_status().elapsed.total_seconds())
            time.sleep(0.05)
    print(f"/health during {name}: median {statistics.median(delays):.3f} s, worst {max(delays):.2f} s")


async def report_flood(engine: AsyncLLMEngine, requests: int) -> None:
    async def answer(row: int) -> None:
        async for _ in engine.generate(f"Row {row} of the table says", SamplingParams(max_tokens=8), str(row)):
            answered.set()

    answered, memory, start = asyncio.Event(), psutil.Process().memory_info().rss, time.perf_counter()
    tasks = [asyncio.create_task(answer(row)) for row in range(requests)]
    await answered.wait()
    seconds, each = time.perf_counter() - start, (psutil.Process().memory_info().rss - memory) / len(tasks)
    print(f"{requests:,} calls of generate: first output after {seconds:.1f} s, {each / 1000:.1f} KB each")


def main() -> None:
    starts = [first_answer_s() for _ in range(5)]
    print(f"launch to first answer: median {statistics.median(starts):.2f} s, worst {max(starts):.2f} s of 5")
    with launch(MODEL) as server:
        report_pauses(server, 32)
        report_pauses(server, 6000)
        report_health(server, "1,280 requests at once", [{"prompt": "Hi", "max_tokens": 2, "stream": True}] * 1280)
        report_memory(server)
        report_idle_cpu(server)
        report_health(server, "8 prompts of 5 MB", [{"prompt": "word " * 10**6, "truncate_prompt_tokens": 8}] * 8)
        report_health(server, "8 prompts of 990,000 ids", [{"prompt": [1234] * 990_000}] * 8)
    with AsyncLLMEngine(AsyncEngineArgs(MODEL, disable_log_stats=True)) as engine:
        asyncio.run(report_flood(engine, 50_000))


if __name__ == "__main__":
    main()
