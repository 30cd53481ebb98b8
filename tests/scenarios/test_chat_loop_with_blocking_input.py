"""A terminal chat that calls input() inside its coroutine, and prints nothing of a finished output."""

import subprocess
import sys
import time

import pytest

from tests.support import SMALL_REAL_MODEL

SCRIPT = """
import asyncio, sys, time
from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

async def main():
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=sys.argv[1], stall_timeout=1))
    params = SamplingParams(
        temperature=0.2, max_tokens=1024, stop=["<|im_start|>", "<|im_end|>"], skip_special_tokens=False
    )
    conversation = ""
    while question := input():
        conversation += f"<|im_start|>user\\n{question}<|im_end|>\\n<|im_start|>assistant\\n"
        shown = ""
        async for result in engine.generate({"prompt": conversation}, params, str(time.monotonic())):
            text = result.outputs[-1].text
            if not result.finished:
                print(text[len(shown):].replace("\\n", " "), end="", flush=True)
                shown = text
        assert (result.prompt, shown) == (conversation, text)
        print(flush=True)
        conversation += text + "<|im_end|>\\n"
    assert not any(engine.stats().restarts.values())

asyncio.run(main())
"""


@pytest.mark.slow
def test_typing_for_longer_than_the_stall_timeout_harms_nothing():
    command = [sys.executable, "-c", SCRIPT, SMALL_REAL_MODEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        for country, capital in [("France", "Paris"), ("Italy", "Rome")]:
            print(f"What is the capital of {country}?", file=program.stdin, flush=True)
            assert capital in program.stdout.readline()
            time.sleep(2.5)
        print(file=program.stdin, flush=True)
    assert program.returncode == 0
