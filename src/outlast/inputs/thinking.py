"""Whether an answer opens with reasoning. The rendered prompt says so, and no flag has to agree with it."""

import enum

OPEN, CLOSE = "<think>", "</think>"


class Thinking(enum.Enum):
    OFF = enum.auto()
    OPTIONAL = enum.auto()  # the model opens it, or does not
    BEGUN = enum.auto()  # the prompt has opened it

    @classmethod
    def after(cls, prompt_end: str) -> "Thinking":
        """For a model that can think, at the start of its turn."""
        end = prompt_end.rstrip()
        return cls.BEGUN if end.endswith(OPEN) else cls.OFF if end.endswith(CLOSE) else cls.OPTIONAL

    @classmethod
    def within(cls, answer_so_far: str) -> "Thinking":
        return cls.BEGUN if answer_so_far.lstrip().startswith(OPEN) and CLOSE not in answer_so_far else cls.OFF
