"""Submits many images at once, and the engine decodes each just in time: python dataset_of_images.py *.png"""

import asyncio
import sys
from pathlib import Path

from outlast import AsyncEngineArgs, AsyncLLMEngine, SamplingParams, TextPrompt

ARGS = AsyncEngineArgs("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False})
QUESTION = "<|im_start|>User:<image>What colour is it?<end_of_utterance>\nAssistant:"


async def describe(engine: AsyncLLMEngine, path: Path) -> None:
    prompt = TextPrompt(prompt=QUESTION, multi_modal_data={"image": path})
    async for output in engine.generate(prompt, SamplingParams(temperature=0, max_tokens=20), path.name):
        if output.finished:
            print(f"{path.name}:{output.outputs[0].text}")


async def main() -> None:
    with AsyncLLMEngine.from_engine_args(ARGS) as engine:
        await asyncio.gather(*(describe(engine, Path(name)) for name in sys.argv[1:]))


asyncio.run(main())
