"""Streams an answer that ends at a stop token. The final text extends all the text that was streamed before it.

The script needs no main guard, and makes its request before any event loop runs.
"""

import asyncio

from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct"))
prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
outputs = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=50, stop_token_ids=[2]), "request")


async def show() -> None:
    async for output in outputs:
        print(output.outputs[0].text)


asyncio.run(show())
