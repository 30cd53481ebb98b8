"""What the chat needs of a model, wherever it runs."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol, TypeAlias

from outlast.common.errors import InvalidInputError

Message: TypeAlias = dict[str, Any]
Part: TypeAlias = dict[str, Any]


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int


class Delta(NamedTuple):
    """What an answer has gained since the last delta."""

    reasoning: str = ""
    text: str = ""
    finish_reason: str | None = None
    usage: Usage | None = None


class TooLongError(InvalidInputError):
    """The conversation was refused for its size, so a shorter one may be answered."""


class Model(Protocol):
    name: str
    context_length: int | None
    takes_images: bool | None  # None if a server does not say

    def names(self) -> list[str]:
        """The models that `switch` takes."""

    def switch(self, name: str) -> None: ...

    def image_part(self, data: bytes) -> Part: ...

    def answer(self, messages: list[Message], seed: int) -> Generator[Delta, None, None]:
        """Streams the answer, which closing the generator aborts."""
