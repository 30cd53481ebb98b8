"""Chats about an image, reading your questions from stdin: python chat_with_images.py photo.jpg"""

import asyncio
import sys

from PIL import Image

from outlast import AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind, SamplingParams, TextPrompt

ARGS = AsyncEngineArgs("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False})
PARAMS = SamplingParams(temperature=0, max_tokens=60, output_kind=RequestOutputKind.DELTA)


async def chat(engine: AsyncLLMEngine, image: Image.Image) -> None:
    text = "<|im_start|>User:<image>"
    for question in sys.stdin:  # blocks the event loop, which does not disturb the engine
        text += f"{question.strip()}<end_of_utterance>\nAssistant:"
        async for output in engine.generate(TextPrompt(prompt=text, multi_modal_data={"image": image}), PARAMS, "turn"):
            print(output.outputs[0].text, end="", flush=True)
            text += output.outputs[0].text
        print()
        text += "<end_of_utterance>\nUser: "


asyncio.run(chat(AsyncLLMEngine.from_engine_args(ARGS), Image.open(sys.argv[1])))
