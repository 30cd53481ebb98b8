"""Measures the `chat` workload with a JSON schema on every request, and how much invalid constraints delay a stream.

python -m benchmarks.structured [FLAGS OF outlast serve]
"""

import asyncio
import itertools
import statistics
import sys
import time

import httpx

from benchmarks.launch import SILENCE_S, launch
from benchmarks.workloads import WARM_UP, WORKLOADS, complete, tokens_per_second

ROUNDS = 3
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "notes": {"type": "array", "items": {"type": "string"}},
}
# minItems keeps answers from ending early, so runs with and without the schema generate equally many tokens.
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}
BAD = {
    "an unknown type": {"json": {"type": "text"}},
    "50,000 open brackets": {"grammar": "start: " + "(" * 50_000},
}


async def report_rate(url: str) -> None:
    await tokens_per_second(url, WARM_UP, guided_json=PEOPLE)
    shares = []
    for _ in range(ROUNDS):
        free = await tokens_per_second(url, WORKLOADS["chat"])
        shares.append(await tokens_per_second(url, WORKLOADS["chat"], guided_json=PEOPLE) / free)
    rounds = ", ".join(f"{share:.0%}" for share in shares)
    print(f"chat with a schema: {statistics.median(shares):.0%} of its rate without ({rounds})")


async def report_refusals(url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=SILENCE_S) as client:
        stream = asyncio.create_task(complete(client, "", [300] * 32, 200))
        await asyncio.sleep(0.5)
        for name, constraint in BAD.items():
            start = time.perf_counter()
            reply = await client.post("/v1/completions", json={"prompt": "A", "structured_outputs": constraint})
            print(f"{name}: status {reply.status_code} after {time.perf_counter() - start:.2f} s")
        gaps = [later - earlier for earlier, later in itertools.pairwise(await stream)]
    print(f"the longest gap in a stream beside them: {max(gaps):.2f} s")


def main() -> None:
    with launch(*sys.argv[1:], "--no-speculation") as server:
        asyncio.run(report_refusals(server.url))
        asyncio.run(report_rate(server.url))


if __name__ == "__main__":
    main()
