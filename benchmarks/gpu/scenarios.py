"""Two programs as their users ran them, on GPUs of 24 GB."""

import asyncio
import io
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig

from benchmarks import random_checkpoints
from benchmarks.gpu.bench import Bench, decode_rate, params, prompts, report, started
from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tests.support import collect
from tests.support.vision import IMAGE, noise, saved

QWEN2_VL_7B = {
    "model_type": "qwen2_vl",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "image_token_id": IMAGE,
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4, "hidden_size": 3584},
}
PIXELS = {"min_pixels": 3136, "max_pixels": 65536}
GIGABYTES, GPTQ_GOAL = 24, 1.8
IMAGES, IMAGES_S = 49443, 420
QUESTION, ANSWER = 927, 200


def _report_memory(bench: Bench, before: int) -> None:
    """PyTorch gives no memory back, so the end shows the peak."""
    used = (bench.used_bytes() - before) / 2**30
    report("GPU memory", f"{used:.1f} GiB", f"within {GIGABYTES}", used <= GIGABYTES)


def gemma(bench: Bench) -> None:
    """The checkpoint is written to disk, with an act-order permutation for each module, as published ones have."""
    config = bench.config(random_checkpoints.CONFIGS["gemma"]().to_dict())
    question, answer = bench.scaled(QUESTION), bench.scaled(ANSWER)
    with tempfile.TemporaryDirectory() as folder:
        random_checkpoints.write(AutoConfig.for_model(**config), Path(folder))
        arguments = bench.arguments(GIGABYTES, 0.9, dtype=torch.float16, quantization="gptq", load_format="auto")
        before = bench.used_bytes()
        with started(Path(folder), "at first", arguments | {"stall_timeout": 15}) as llm:
            for pause_s in (0, 0 if bench.rehearsal else 20):  # the second is longer than the stall timeout
                time.sleep(pause_s)
                start, [result] = (
                    time.perf_counter(),
                    llm.generate(prompts(1, question), params(answer), use_tqdm=False),
                )
                tokens = len(result.outputs[0].token_ids)
                print(f"  after {pause_s} s idle: {tokens} tokens in {time.perf_counter() - start:.2f} s")
            four_bits = decode_rate(llm, 1, QUESTION + ANSWER // 2, answer), decode_rate(llm, bench.scaled(64))
            assert not any(llm.stats().restarts.values()), llm.stats().restarts
            _report_memory(bench, before)
    with (
        bench.folder(config | {"quantization_config": None}) as folder,
        started(folder, "in bfloat16, with all of the GPU", bench.arguments(max_model_len=2048)) as llm,
    ):
        ratio = four_bits[0] / decode_rate(llm, 1, QUESTION + ANSWER // 2, answer)
        found = f"{four_bits[0]:,.0f} tokens/s, {ratio:.2f} times bfloat16's"
        report("GPTQ at batch 1", found, f"{GPTQ_GOAL} times", ratio >= GPTQ_GOAL)
        print(f"  at batch 64: {four_bits[1]:,.0f} tokens/s, and {decode_rate(llm, bench.scaled(64)):,.0f} in bfloat16")


def qwen(bench: Bench) -> None:
    """Every row becomes a task at once, on a new thread and loop for each batch. An answer is a label of 8 tokens."""
    files = [saved(noise(320, 240 - seed, seed).quantize(200), transparency=0) for seed in range(64)]
    question, total = [IMAGE, *prompts(1, 32)[0]["prompt_token_ids"]], 50 if bench.rehearsal else IMAGES

    async def row(number: int) -> None:
        # A salt makes the encoder and the prefix cache take each row as new, as they would a different image.
        image = {"image": Image.open(io.BytesIO(files[number % len(files)]))}
        prompt = {"prompt_token_ids": question, "multi_modal_data": image, "cache_salt": str(number)}
        await collect(engine.generate(prompt, SamplingParams(temperature=0, max_tokens=8), str(number)))

    async def batch(rows: range) -> int:
        done, late = await asyncio.wait([asyncio.create_task(row(each)) for each in rows], timeout=IMAGES_S)
        for task in late:
            task.cancel()
        return len([task.result() for task in done])

    arguments, before = bench.arguments(GIGABYTES, mm_processor_kwargs=PIXELS), bench.used_bytes()
    with (
        bench.folder(bench.config(QWEN2_VL_7B)) as folder,
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(str(folder), **arguments)) as engine,
    ):
        for rows in (range(total, total + 12), range(total)):
            with ThreadPoolExecutor(1) as thread:
                start, done = time.perf_counter(), thread.submit(asyncio.run, batch(rows)).result()
        found = f"{done:,} answered, at {done / (time.perf_counter() - start):.1f} images/s"
        report(f"{total:,} images at once", found, f"all in {IMAGES_S} s", done == total)
        assert not any(engine.stats().restarts.values()), engine.stats().restarts
        _report_memory(bench, before)
