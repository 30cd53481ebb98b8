"""A script with no main guard, which stops on a special token that is not the tokenizer's EOS."""

import json
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support import SMALL_REAL_MODEL

SCRIPT = """
import asyncio, json, sys
from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(sys.argv[1], tokenizer=sys.argv[2]))
prompt = "<|im_start|>user\\nWhat is the capital of France?<|im_end|>\\n<|im_start|>assistant\\n"
results = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=200, stop_token_ids=[2]), "req_test")

async def stream():
    async for result in results:
        print(json.dumps([result.outputs[0].text, result.outputs[0].stop_reason]))

asyncio.new_event_loop().run_until_complete(stream())
"""


@pytest.mark.slow
def test_the_final_text_extends_what_was_streamed(tmp_path):
    AutoTokenizer.from_pretrained(SMALL_REAL_MODEL, eos_token="<|endoftext|>").save_pretrained(tmp_path)
    (tmp_path / "app.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, tmp_path / "app.py", SMALL_REAL_MODEL, tmp_path])
    *streamed, (final, stop_reason) = map(json.loads, printed.splitlines())
    assert (final, stop_reason) == (streamed[-1][0], 2)
    assert "Paris" in final
    assert all(final.startswith(text) for text, _ in streamed)
