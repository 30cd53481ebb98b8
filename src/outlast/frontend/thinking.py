"""Tells from the rendered prompt whether a reply begins with reasoning, so that no flag has to match the model."""

import enum
from collections.abc import Callable
from typing import NamedTuple

# vLLM's names. Each says only that the model reasons, since the tags are found from the tokenizer.
PARSER_NAMES = (
    *("deepseek_r1", "deepseek_v3", "gemma4", "glm45", "glm47", "granite", "granite_thinking_parser", "mistral"),
    *("nemotron_v3", "olmo3", "openai_gptoss", "qwen3", "qwen4"),
)


class Tags(NamedTuple):
    """The tags that a model writes around its reasoning."""

    open: str
    label: str  # follows the opening
    close: str
    gap: str  # the most line breaks that follow the closing
    others: tuple[str, ...] = ()
    recurs: bool = False  # reasoning may open anywhere in a reply, even if the prompt has turned it off

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, *self.others


CHANNEL, MESSAGE, START, END, CONSTRAIN = "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"
THINK = Tags("<think>", "", "</think>", "\n\n")
GEMMA = Tags("<|channel>", "thought\n", "<channel|>", "", recurs=True)
HARMONY = Tags(CHANNEL, "analysis", END, "", (MESSAGE, START, CONSTRAIN), recurs=True)  # a list of messages
MISTRAL = Tags("[THINK]", "", "[/THINK]", "")
GRANITE = Tags("Here is my thought process:", "", "Here is my response:", "\n")  # Granite 3.2's


def tags_of(marker_id: Callable[[str], int | None], template: str) -> Tags:
    """Goes by the tokenizer's control tokens, and then by the model's own chat template."""
    own = next((tags for tags in (GEMMA, HARMONY, THINK, MISTRAL) if None not in map(marker_id, tags.markers)), None)
    if own and (own != MISTRAL or THINK.close not in template):  # other families borrow Mistral's vocabulary
        return own
    return GRANITE if GRANITE.open in template else THINK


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
