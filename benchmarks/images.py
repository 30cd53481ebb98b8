"""Measures SmolVLM-256M on 512-pixel images, against transformers in float32 and any servers given with --peer.

python -m benchmarks.images [--peer llama.cpp=http://127.0.0.1:8080] [--longest-edge 512]
"""

import argparse
import asyncio
import io
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import torch
import transformers
from PIL import Image

from benchmarks.launch import SILENCE_S, launch
from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from outlast.common.machine import usable_cores
from tests.support.vision import QWEN_IMAGE, REAL_VISION_MODEL, data_url, noise, save_vision_model, saved

STREAMS, ANSWER_TOKENS, FLOOD = 16, 16, 49_443
QUESTION = "What is in this image?"

Engine = Callable[[list[bytes], int], int]
"""Answers one question per image concurrently, with the given number of tokens. Returns one prompt's length."""

_seeds = itertools.count(os.getpid())


def fresh_image() -> bytes:
    return saved(noise(512, 512, next(_seeds)), "JPEG")


def question_about(image: bytes) -> dict:
    part = {"type": "image_url", "image_url": {"url": data_url(image, "image/jpeg")}}
    return {"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}


def chat(url: str, messages: list[dict], tokens: int) -> dict:
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=SILENCE_S).raise_for_status().json()


def served(url: str) -> Engine:
    def answer(images: list[bytes], tokens: int) -> int:
        with ThreadPoolExecutor(len(images)) as streams:
            replies = list(streams.map(lambda image: chat(url, [question_about(image)], tokens), images))
        return replies[0]["usage"]["prompt_tokens"]

    return answer


def in_transformers(options: dict) -> Engine:
    torch.set_num_threads(usable_cores())
    model = transformers.AutoModelForImageTextToText.from_pretrained(REAL_VISION_MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(REAL_VISION_MODEL)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def answer(files: list[bytes], tokens: int) -> int:
        images = [[Image.open(io.BytesIO(file))] for file in files]
        inputs = processor(text=[text] * len(images), images=images, return_tensors="pt", **options)
        model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        return inputs["input_ids"].shape[1]

    return answer


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def compare(engines: dict[str, Engine]) -> None:
    lengths = [engine([fresh_image()], 1) for engine in engines.values()]  # also warms up each engine
    rounds = [[seconds(engine, [fresh_image()], 1) for engine in engines.values()] for _ in range(3)]
    firsts = [statistics.median(column) for column in zip(*rounds, strict=True)]
    images = [fresh_image() for _ in range(STREAMS)]
    rates = [STREAMS / seconds(engine, images, ANSWER_TOKENS) for engine in engines.values()]
    for name, length, first, rate in zip(engines, lengths, firsts, rates, strict=True):
        print(
            f"{name:14}{length:5} prompt tokens; first token {first:6.2f} s (Outlast {first / firsts[0]:.2f} times as "
            f"fast); {rate:.3f} images/s at {STREAMS} streams ({rates[0] / rate:.2f} times)"
        )


def second_question(url: str) -> None:
    messages = [question_about(fresh_image())]
    first = seconds(chat, url, messages, 1)
    messages += [{"role": "assistant", "content": "Static."}, {"role": "user", "content": "What colour is it?"}]
    second = seconds(chat, url, messages, 1)
    print(f"A second question starts after {second:.2f} s, {first / second:.0f} times sooner than the first")


async def flood(folder: str) -> None:
    """Submits all requests at once, each with its own PIL image that is open but not yet decoded."""
    with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(folder, disable_log_stats=True)) as engine:
        processes = [psutil.Process(), psutil.Process(engine.stats().worker_pid)]
        images = [
            Image.open(io.BytesIO(saved(noise(64, 48, seed).resize((256, 192)), "JPEG"))) for seed in range(FLOOD)
        ]
        idle, answered = sum(process.memory_info().rss for process in processes), []

        async def ask(number: int, image: Image.Image) -> None:
            prompt = {"prompt": QWEN_IMAGE + QUESTION, "multi_modal_data": {"image": image}}
            async for output in engine.generate(prompt, SamplingParams(max_tokens=4), str(number)):
                if output.finished:
                    answered.append(time.perf_counter())

        start, peak, gaps = time.perf_counter(), 0, []
        everything = asyncio.gather(*itertools.starmap(ask, enumerate(images)))
        while not everything.done():
            peak, before = max(peak, sum(process.memory_info().rss for process in processes)), time.perf_counter()
            await asyncio.sleep(0.05)
            gaps.append(time.perf_counter() - before - 0.05)
        await everything
    print(
        f"{len(answered):,} requests at once on a small Qwen2-VL: the first answer after {answered[0] - start:.1f} s "
        f"and the last after {answered[-1] - start:.0f} s; {(peak - idle) / 1e6:.0f} MB above idle; the loop took "
        f"{gaps[0]:.1f} s to start them, and was then at most {max(gaps[1:]):.2f} s late"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--longest-edge", type=int, default=2048, help="the model's own makes 17 tiles, and 512 one")
    parser.add_argument("--only", choices=("speed", "flood"))
    given = parser.parse_args()
    if given.only != "flood":
        options = {"size": {"longest_edge": given.longest_edge}}
        with launch(REAL_VISION_MODEL, "--mm-processor-kwargs", json.dumps(options)) as server:
            peers = {name: served(url) for name, url in (peer.split("=", 1) for peer in given.peer)}
            compare({"Outlast": served(server.url), "transformers": in_transformers(options), **peers})
            second_question(server.url)
    if given.only != "speed":
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(flood(save_vision_model(folder, "qwen2_vl")))


if __name__ == "__main__":
    main()
