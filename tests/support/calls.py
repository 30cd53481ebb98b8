"""Tools with every kind of argument, and what published chat templates write for calls to them."""

import functools
import json
from typing import Literal

import pydantic
from transformers.utils.chat_template_utils import render_jinja_template

from outlast import InvalidInputError
from outlast.frontend.chat import abilities
from outlast.frontend.chat.messages import text_of
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.replies.transcript import Change
from outlast.frontend.thinking import THINK, Thinking
from tests.support.published import llama_cpp_source, vllm_source


class Place(pydantic.BaseModel):
    street: str
    floor: int | None = None


class Ship(pydantic.BaseModel):
    to: str
    zip: str | None = None
    version: str = ""
    speed: Literal["1", "2", "fast"] = "1"
    count: int = 1
    weight: float | None = None
    fragile: bool = False
    tags: list[str] = []
    place: Place | None = None


SCHEMAS = {"ship": Ship.model_json_schema(), "clock": {"type": "object", "properties": {}}}
# The end of a turn, or the start of the next, neither of which reaches a reply's text.
TURN_ENDS = ("<|im_end|>", "<|eot", "<|eom_id|>", "</s>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "<sep>")
TURN_ENDS += ("<|tool_response>", "<|call|>", "<SPECIAL_12>", "<|role_end|>", "</assistant>", "<end_of_turn>")
TURN_ENDS += ("\n<|end|>",)


def tools_of(schemas, **more):
    functions = ({"name": name, "description": "A tool.", "parameters": each, **more} for name, each in schemas.items())
    return [{"type": "function", "function": each} for each in functions]


@functools.cache
def template(name):
    """One of llama.cpp's copies of published templates, or one of vLLM's examples."""
    if name.startswith("vllm "):
        return (vllm_source() / "examples" / f"tool_chat_template_{name.removeprefix('vllm ')}.jinja").read_text()
    return (llama_cpp_source() / "models" / "templates" / f"{name}.jinja").read_text()


def written(name, calls):
    """What a template writes for calls, which is where it differs from a turn of text, up to the end of the turn."""

    def rendered(message):
        chat = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": ""} | message]
        options = {"tools": tools_of(SCHEMAS), "chat_template": template(name), "bos_token": "", "eos_token": "</s>"}
        return render_jinja_template([chat], **options)[0][0]

    functions = [{"name": tool, "arguments": arguments} for tool, arguments in calls]
    listed = [{"id": f"call0000{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    text, plain = rendered({"tool_calls": listed}), rendered({"content": "~"})
    start = next(at for at in range(len(text)) if text[at] != plain[at])
    text = text[start - text[:start].endswith("<") :]  # both may go on with a tag
    text = text.partition("</think>")[2] or text
    return text[: min(text.find(end) % (len(text) + 1) for end in TURN_ENDS)]


@functools.cache
def abilities_of(source):
    def write(messages, variables):
        chat = [each | {"content": text_of(each)} for each in messages]
        options = {"chat_template": source, "bos_token": "", "eos_token": "</s>", "add_generation_prompt": True}
        try:
            return render_jinja_template([chat], **options, **variables)[0][0]
        except Exception as error:
            raise InvalidInputError(str(error)) from None

    return abilities.probe(write, source, with_tools=True, placeholder=None)


def expecting(parser, thinking=Thinking.OFF, tags=THINK, *, schemas=SCHEMAS, choice="auto", source="", **more):
    use = ToolUse.of(tools_of(schemas, **more), choice, None)
    source = source or "{{ tools }} {{ tool_calls }}"
    return ReplyFormat.of(thinking, tags, use, source, abilities_of(source), parser)


def streamed(expected, pieces, finish_reason="stop"):
    """What a client makes of the events alone."""
    reply, blocks, is_open = Reply(expected), [], False
    for at, piece in enumerate(pieces, 1):
        for change, block, text in reply.read(piece, finish_reason if at == len(pieces) else None):
            assert is_open != (change is Change.OPENED)
            is_open = change is not Change.CLOSED
            if change is Change.OPENED:
                blocks.append([block.kind, block.name, ""])
            blocks[-1][2] += text
    assert not is_open
    return blocks


def read(expected, text, finish_reason="stop", *, at_every_cut=False):
    """Each block as text, as ("reasoning", text) or as (name, arguments), which is the same whole and streamed."""
    blocks = streamed(expected, [text], finish_reason)
    assert streamed(expected, list(text) or [""], finish_reason) == blocks
    for at in range(len(text) if at_every_cut else 0):
        assert streamed(expected, [text[:at], text[at:]], finish_reason) == blocks
    return [text if kind == "text" else (name, _parsed(text)) if name else (kind, text) for kind, name, text in blocks]


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
