"""An evaluation that turns every row into a task at once, under a new thread and loop for each batch."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from outlast import SamplingParams
from outlast.frontend.images.image_processor import ImageProcessor
from tests.support import collect
from tests.support.vision import QWEN_IMAGE, noise, saved


@pytest.mark.slow
def test_answers_start_before_most_rows_are_prepared_and_every_row_ends(tiny_qwen_vl, new_engine, monkeypatch):
    engine = new_engine(tiny_qwen_vl, mm_processor_kwargs={"min_pixels": 3136, "max_pixels": 65536}, max_num_seqs=8)
    files = [saved(noise(40 + seed, 90, seed).quantize(9), transparency=0) for seed in range(20)]
    ids = engine.tokenizer.encode(f"{QWEN_IMAGE}Which label fits?")
    params = SamplingParams(temperature=0, max_tokens=4, n=1, best_of=1, use_beam_search=False, logprobs=None)
    prepared, ahead, lay_out = [], [], ImageProcessor.lay_out
    monkeypatch.setattr(ImageProcessor, "lay_out", lambda *args: prepared.append(1) or lay_out(*args))

    async def row(number):
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": Image.open(io.BytesIO(files[number % 20]))}}
        result = (await collect(engine.generate(prompt, params, str(number))))[-1]
        ahead.append(len(prepared) - engine.stats().generated_tokens // 4)
        return result.outputs[0].token_ids

    async def batch(rows):
        return await asyncio.gather(*map(row, range(rows)))

    answers = []
    for rows in (1000, 40):
        with ThreadPoolExecutor(1) as thread:
            answers += thread.submit(asyncio.run, batch(rows)).result()
    assert answers == answers[:20] * 52
    assert max(ahead) < 200
