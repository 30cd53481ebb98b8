"""`outlast chat`: a streaming chat in the terminal."""

import contextlib
import importlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from outlast.api import settings
from outlast.api.args import EngineArgs
from outlast.api.options import count, option
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.engine.core import Engine
from outlast.engine.stream import StreamGroup
from outlast.frontend.chat.messages import Message
from outlast.frontend.chat.template import Chat
from outlast.frontend.images.decoding import is_image, read_file
from outlast.frontend.sampling_params import RequestOutputKind, SamplingParams

# Control characters are stripped, so that a model's text cannot send escape sequences to the terminal.
CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})
# A terminal pastes a dragged file in quotes, or with a backslash before each space.
_WORD = re.compile(r"""(?<![^\s(])(?:'(?:[^']|'\\'')+'|"[^"]+"|`[^`]+`|(?!\()(?:\\.|\S)+?)(?=[),.:;?!]*(?:\s|$))""")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")


@dataclass
class ChatOptions:
    system_prompt: str | None = option(None, str, "Opens the conversation.")
    temperature: float | None = option(None, float, "Default: the model's, or else 0.6.")
    max_tokens: int | None = option(None, count, "The longest answer. Default: to the end of the context.")


def chat(engine_args: EngineArgs, options: ChatOptions) -> None:
    with Engine(settings.resolve(engine_args)) as engine:
        _chat_loop(engine, options)


def _chat_loop(engine: Engine, options: ChatOptions) -> None:
    params = engine.processor.default_params(
        {"temperature": 0.6, "top_p": 0.9, "max_tokens": None},
        temperature=options.temperature,
        max_tokens=options.max_tokens,
        output_kind=RequestOutputKind.DELTA,
    )
    opening: list[Message] = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing
        print("Ctrl-C stops an answer, /clear starts over, and Ctrl-D or /exit leaves.", file=sys.stderr)
        if engine.processor.images:
            print("To show an image, type its path or drag it here.", file=sys.stderr)
    history = opening
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            history = opening
        elif line:
            try:
                content = with_images(line) if engine.processor.images else line
                asked = [*history, {"role": "user", "content": content}]
                history = [*asked, {"role": "assistant", "content": _answer(engine, asked, params)}]
            except OutlastError as error:
                is_bad_prompt = isinstance(error, InvalidInputError) and error.parameter == "prompt"
                hint = " /clear starts over." if is_bad_prompt and history else ""
                print(f"{error}{hint}", file=sys.stderr)


def with_images(line: str) -> list[dict[str, Any]]:
    """Splits a typed line into content parts: the image files that it names, and then the remaining text."""
    images: list[bytes] = []

    def attach(text: str) -> str:
        quoted = len(text) > 2 and text[0] == text[-1] in "'\"`"
        name = text[1:-1].replace("'\\''", "'") if quoted else re.sub(r"\\(.)", r"\1", text)
        path = Path(unquote(name.removeprefix("file://")) if name.startswith("file://") else os.path.expanduser(name))
        looks_like_one = path.suffix.lower() in _IMAGE_SUFFIXES
        if not (os.path.isfile(path) and (looks_like_one or is_image(path))):
            if looks_like_one:
                print(f"There is no file {name!r}, so it is sent as text.", file=sys.stderr)
            return text
        images.append(read_file(path))
        return ""

    rest = attach(line) if os.path.isfile(line) else _WORD.sub(lambda word: attach(word[0]), line).strip()
    return [
        *({"type": "image", "image": data} for data in images),
        {"type": "text", "text": rest or "Describe this image."},
    ]


def _answer(engine: Engine, messages: list[Message], params: SamplingParams) -> str:
    text = ""
    with contextlib.closing(StreamGroup()) as group, contextlib.suppress(KeyboardInterrupt):
        group.add(engine.submit(engine.processor.prepare(Chat(messages=messages, request_id="chat"), params)))
        for _, output in group.drain():
            piece = output.outputs[0].text if output else ""
            text += piece
            print(piece.translate(CONTROLS), end="", flush=True)
    print(flush=True)
    return text
