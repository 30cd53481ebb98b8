"""A 4-bit Gemma 2 asked for in float16, and a pause before the second question."""

import asyncio
import time

import pytest
import torch

from outlast import SamplingParams
from tests.support import checkpoints, collect, quantizers


@pytest.mark.slow
def test_both_questions_are_answered_as_the_dequantized_model_would(tmp_path, new_engine):
    folder = checkpoints.save_model(tmp_path, "gemma2", **quantizers.SHAPE, sliding_window=256)
    reference = quantizers.as_gptq(folder, desc_act=True)
    arguments = {"disable_log_requests": True, "disable_log_stats": True, "trust_remote_code": True}
    arguments |= {"gpu_memory_utilization": 0.9, "dtype": torch.float16, "quantization": "gptq", "load_format": "auto"}
    engine = new_engine(folder, stall_timeout=1, **arguments)

    async def ask(first_id):
        prompt = [first_id + at * 7 % 400 for at in range(927)]
        params = SamplingParams(temperature=0.7, max_tokens=200, ignore_eos=True, logprobs=0)
        outputs = [each.outputs[0] for each in await collect(engine.generate(prompt, params, "request"))]
        answer = outputs[-1].token_ids
        assert len(answer) == 200
        assert all(outputs[-1].text.startswith(output.text) for output in outputs)
        expected = checkpoints.reference_logprobs(reference, prompt + answer)[range(926, 1126), answer]
        assert outputs[-1].cumulative_logprob == pytest.approx(float(expected.sum()), rel=0.01)

    async def converse():
        await ask(10)
        time.sleep(2)
        await ask(20)

    asyncio.run(converse())
    assert not any(engine.stats().restarts.values())
