"""`outlast chat`: a streaming chat in the terminal."""

import contextlib
import importlib
import sys
from dataclasses import dataclass

from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.sampling_params import RequestOutputKind, SamplingParams
from outlast.engine.args import EngineArgs
from outlast.engine.core import Engine
from outlast.engine.options import count, option
from outlast.engine.stream import StreamGroup
from outlast.inputs.chat import Chat
from outlast.inputs.rules import Terms

# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


@dataclass
class ChatOptions:
    system_prompt: str | None = option(None, str, "Opens the conversation.")
    temperature: float | None = option(None, float, "Default: the model's, or else 0.6.")
    max_tokens: int | None = option(None, count, "The longest answer. Default: to the end of the context.")


def chat(engine_args: EngineArgs, options: ChatOptions) -> None:
    engine = Engine(engine_args)
    try:
        _converse(engine, options)
    finally:
        engine.shutdown()


def _converse(engine: Engine, options: ChatOptions) -> None:
    params = engine.default_params(
        {"temperature": 0.6, "top_p": 0.9, "max_tokens": None},
        temperature=options.temperature,
        max_tokens=options.max_tokens,
        output_kind=RequestOutputKind.DELTA,
    )
    opening = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing
        print("Ctrl-C stops an answer, /clear starts over, and Ctrl-D or /exit leaves.", file=sys.stderr)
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
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(engine, asked, params)}]
            except OutlastError as error:
                hint = " /clear starts over." if isinstance(error, InvalidInputError) and history else ""
                print(f"{error}{hint}", file=sys.stderr)


def _answer(engine: Engine, messages: list[dict[str, str]], params: SamplingParams) -> str:
    text = ""
    with contextlib.closing(StreamGroup()) as group, contextlib.suppress(KeyboardInterrupt):
        group.add(engine.submit(Chat(messages=messages).render(engine.tokenizer), Terms(params), "chat"))
        for _, output in group.drain():
            piece = output.outputs[0].text if output else ""
            text += piece
            print(piece.translate(_CONTROLS), end="", flush=True)
    print(flush=True)
    return text
