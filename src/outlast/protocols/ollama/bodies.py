"""The request bodies of Ollama's API. Null means unset."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from outlast.protocols.schemas import ListOf, ModelBody, Objects, TokenIds

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_AMOUNT = re.compile(f"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_LONGEST_S = 10**9  # decades, which is as good as for ever


def _as_seconds(given: Any) -> float:
    """Reads a number of seconds, or a duration as Go writes it, such as 1h30m. A negative one means for ever."""
    if isinstance(given, str) and len(given) < 100:
        text, sign = re.sub("^[+-]", "", given), -1 if given.startswith("-") else 1
        if re.fullmatch(_NUMBER, text):
            given = sign * float(text)
        elif text and not _AMOUNT.sub("", text):
            given = sign * sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _AMOUNT.findall(text))
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise ValueError("give seconds, or a duration such as 5m")
    return given if 0 <= given < _LONGEST_S else math.inf


class Options(BaseModel):
    """The options that work. The others are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    seed: int | None = None
    num_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_last_n: int | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: ListOf[str] | str | None = None


class RunBody(ModelBody):
    """What the requests that run a model have in common."""

    keep_alive: Annotated[float, BeforeValidator(_as_seconds, json_schema_input_type=float | str)] | None = None
    options: Options | None = None
    truncate: bool | None = None


class AnswerBody(RunBody):
    stream: bool | None = None
    format: Literal["json", ""] | dict[str, Any] | None = None
    think: StrictBool | Literal["low", "medium", "high", "max"] | None = None
    shift: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


class Message(BaseModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: ListOf[str] | None = None
    tool_calls: Objects | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(AnswerBody):
    messages: ListOf[Message] | None = None
    tools: Objects | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages


class GenerateBody(AnswerBody):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: TokenIds | None = None
    raw: bool | None = None
    images: ListOf[str] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)


class EmbedBody(RunBody):
    input: str | ListOf[str] | None = None
    dimensions: int | None = None


class OlderEmbedBody(RunBody):
    prompt: str | None = None


class ShowBody(ModelBody):
    name: str | None = Field(None, description="The older name of `model`.")
    verbose: bool | None = None
