"""What tests of several parts share."""

import asyncio
import time
from pathlib import Path

PROSE = (Path(__file__).parent / "prose.txt").read_text()
SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(condition, timeout_s=60):
    """The limit is there to end a failing test, not to measure anything."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


async def collect(outputs):
    return [output async for output in outputs]


def run_all(engine, jobs):
    """Each (prompt, params) job's final output, or its exception."""

    async def final(index, prompt, params):
        return (await collect(engine.generate(prompt, params, str(index))))[-1]

    async def main():
        return await asyncio.gather(*(final(index, *job) for index, job in enumerate(jobs)), return_exceptions=True)

    return asyncio.run(main())


def answer(result):
    """All that must be the same, bit for bit, however a request was run."""
    if isinstance(result, BaseException):
        raise result
    return result.prompt_logprobs, result.outputs
