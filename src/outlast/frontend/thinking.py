"""Whether an answer opens with reasoning. The rendered prompt says so, and no flag has to agree with it."""

import enum
from collections.abc import Callable
from typing import NamedTuple

PARSER_NAMES = ("qwen3", "deepseek_r1", "gemma4", "openai_gptoss")  # vLLM's


class Tags(NamedTuple):
    """What a model writes around its reasoning."""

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
HARMONY = Tags(CHANNEL, "analysis", END, "", (MESSAGE, START, CONSTRAIN))  # gpt-oss's reply is a row of messages


def tags_of(marker_id: Callable[[str], int | None]) -> Tags:
    return next((tags for tags in (GEMMA, HARMONY) if None not in map(marker_id, tags.markers)), THINK)


class Thinking(enum.Enum):
    OFF = enum.auto()
    OPTIONAL = enum.auto()  # the model opens it, or does not
    BEGUN = enum.auto()  # the prompt has opened it

    @classmethod
    def after(cls, prompt_end: str, tags: Tags) -> "Thinking":
        """For a model that can think, at the start of its turn."""
        end = prompt_end.rstrip()
        if end.endswith((tags.open + tags.label).rstrip()):
            return cls.BEGUN
        return cls.OFF if end.endswith((tags.close, MESSAGE)) else cls.OPTIONAL

    @classmethod
    def within(cls, answer_so_far: str, tags: Tags) -> "Thinking":
        return (
            cls.BEGUN if answer_so_far.lstrip().startswith(tags.open) and tags.close not in answer_so_far else cls.OFF
        )
