"""A conversation: its system prompt, and the turns that the model still sees."""

import time
from dataclasses import dataclass, field
from typing import TypeAlias

from outlast.cli.chat.model import Delta, Message, Part, Usage

Question: TypeAlias = str | list[Part]


@dataclass
class Turn:
    """A question, and as much of its answer as has arrived."""

    question: Question
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage | None = None
    arrivals_s: list[float] = field(default_factory=list)

    def add(self, delta: Delta) -> None:
        self.reasoning.append(delta.reasoning)
        self.text.append(delta.text)
        self.finish_reason, self.usage = delta.finish_reason or self.finish_reason, delta.usage or self.usage
        if self.has_begun:  # a server may open its stream before it has read the prompt
            self.arrivals_s.append(time.perf_counter())

    @property
    def has_begun(self) -> bool:
        return any(self.text) or any(self.reasoning)

    @property
    def tokens_per_second(self) -> float | None:
        """The speed from the first token on, which leaves out loading the model and reading the prompt."""
        if not self.usage or self.usage.completion_tokens < 2 or len(self.arrivals_s) < 2:
            return None
        return (self.usage.completion_tokens - 1) / (self.arrivals_s[-1] - self.arrivals_s[0])

    def messages(self) -> list[Message]:
        """The reasoning goes in a field of its own, so the chat template decides whether the model sees it again."""
        answer = {"role": "assistant", "content": "".join(self.text)}
        if reasoning := "".join(self.reasoning):
            answer |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return [{"role": "user", "content": self.question}, answer]


def messages_of(system_prompt: str | None, turns: list[Turn], question: Question) -> list[Message]:
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [
        *opening,
        *(message for turn in turns for message in turn.messages()),
        {"role": "user", "content": question},
    ]


def without_images(message: Message) -> Message:
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": "".join(part.get("text", "") for part in content)}


def newer_half(turns: list[Turn]) -> list[Turn]:
    """What stays when the context is full. Dropping one turn each time would miss the prefix cache each time."""
    return turns[(len(turns) + 1) // 2 :]
