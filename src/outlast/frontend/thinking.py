"""Tells from the rendered prompt whether a reply begins with reasoning, so that no flag has to match the model."""

import enum
from collections.abc import Callable
from typing import NamedTuple

PARSER_NAMES = ("qwen3", "deepseek_r1", "gemma4", "openai_gptoss")  # vLLM's


class Tags(NamedTuple):
    """The tags that a model writes around its reasoning."""

    open: str
    label: str  # follows the opening
    close: str
    gap: str  # follows the closing
    others: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, *self.others


CHANNEL, MESSAGE, START, END, CONSTRAIN = "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"
THINK = Tags("<think>", "", "</think>", "\n\n")
GEMMA = Tags("<|channel>", "thought\n", "<channel|>", "")
HARMONY = Tags(CHANNEL, "analysis", END, "", (MESSAGE, START, CONSTRAIN))  # a gpt-oss reply is a list of messages


def tags_of(marker_id: Callable[[str], int | None]) -> Tags:
    return next((tags for tags in (GEMMA, HARMONY) if None not in map(marker_id, tags.markers)), THINK)


class Thinking(enum.Enum):
    OFF = enum.auto()
    OPTIONAL = enum.auto()  # the model may open a reasoning block
    BEGUN = enum.auto()  # the prompt ends inside a reasoning block

    @classmethod
    def after(cls, prompt_end: str, tags: Tags) -> "Thinking":
        """Returns a reasoning model's state at the start of its turn, from how the prompt ends."""
        end = prompt_end.rstrip()
        if end.endswith((tags.open + tags.label).rstrip()):
            return cls.BEGUN
        return cls.OFF if end.endswith((tags.close, MESSAGE)) else cls.OPTIONAL

    @classmethod
    def within(cls, answer_so_far: str, tags: Tags) -> "Thinking":
        is_open = answer_so_far.lstrip().startswith(tags.open) and tags.close not in answer_so_far
        return cls.BEGUN if is_open else cls.OFF
