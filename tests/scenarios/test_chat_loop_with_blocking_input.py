"""A terminal chat about images that calls input() inside its coroutine, and prints nothing of a finished output.

It sends an image only on the turn after loading it, and only the first of several.
"""

import subprocess
import sys
import time

import pytest

from tests.support.vision import REAL_VISION_MODEL, disc

SCRIPT = """
import asyncio, sys, time
sys.modules["torch"] = None  # as if it were not installed
from PIL import Image
from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

async def main():
    args = AsyncEngineArgs(model=sys.argv[1], stall_timeout=1, mm_processor_kwargs={"do_image_splitting": False})
    engine = AsyncLLMEngine.from_engine_args(args)
    params = SamplingParams(
        temperature=0.2, max_tokens=1024, stop=["<|im_start|>", "<end_of_utterance>"], skip_special_tokens=False
    )
    conversation = "<|im_start|>"
    while line := input():
        *paths, question = line.split(";")
        conversation += f"User:{'<image>' * len(paths)}{question}<end_of_utterance>\\nAssistant:"
        inputs = {"prompt": conversation} | ({"multi_modal_data": {"image": Image.open(paths[0])}} if paths else {})
        shown = ""
        async for result in engine.generate(inputs, params, str(time.monotonic())):
            text = result.outputs[-1].text
            if not result.finished:
                print(text[len(shown):].replace("\\n", " "), end="", flush=True)
                shown = text
        assert (result.prompt, shown) == (conversation, text)
        print(flush=True)
        conversation += text + "<end_of_utterance>\\n"
    assert not any(engine.stats().restarts.values())

asyncio.run(main())
"""


@pytest.mark.slow
def test_every_turn_is_answered_although_typing_takes_longer_than_the_stall_timeout(tmp_path):
    disc("red").save(image := tmp_path / "disc.png")
    turns = [
        (f"{image};What colour is the circle?", "red"),
        ("What is the capital of France?", "paris"),
        (f"{image};{image};What colour is the circle?", "red"),
    ]
    command = [sys.executable, "-c", SCRIPT, REAL_VISION_MODEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        for line, expected in turns:
            print(line, file=program.stdin, flush=True)
            assert expected in program.stdout.readline().lower()
            time.sleep(2)
        print(file=program.stdin, flush=True)
    assert program.returncode == 0
