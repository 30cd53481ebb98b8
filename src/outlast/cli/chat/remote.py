"""A model on a running server, reached through Chat Completions."""

import base64
import contextlib
import io
import os
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import msgspec

from outlast.api.args import EngineArgs
from outlast.cli.chat.client import Client, ServerError, message_of
from outlast.cli.chat.model import Delta, Message, Part, Usage
from outlast.cli.chat.options import ChatOptions
from outlast.common.errors import InvalidInputError, OutlastError

Body = TypeVar("Body")

# A server limits a request's size, and each request holds every image of the conversation.
_MAX_IMAGE_BYTES = 2 << 20
_SCALED_IMAGE_SIZE = (2048, 2048)


class _Entry(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    tasks: tuple[str, ...] = ("generate",)


class _Listing(msgspec.Struct):
    data: list[_Entry]


class _Details(msgspec.Struct):
    capabilities: list[str]


class _Text(msgspec.Struct, frozen=True):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Text = _Text()
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: Any = None


class RemoteModel:
    name: str
    context_length: int | None
    takes_images: bool | None

    def __init__(self, client: Client, args: EngineArgs, options: ChatOptions) -> None:
        self._client = client
        fields = {
            "temperature": options.temperature,
            "max_tokens": options.max_tokens,
            "chat_template_kwargs": args.default_chat_template_kwargs,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self.switch(args.model)

    def names(self) -> list[str]:
        return list(self._entries())

    def switch(self, name: str) -> None:
        """With an empty name, takes the server's first model that can chat."""
        entries = self._entries()
        if not entries:
            raise InvalidInputError(f"The server at {self._client.address} has no model that can chat.", "model")
        spellings = (name, f"{name}:latest", name.removesuffix(":latest")) if name else entries
        if not (entry := next((entries[each] for each in spellings if each in entries), None)):
            raise InvalidInputError(f"The server has no chat model {name!r}. It has {', '.join(entries)}.", "model")
        self.name, self.context_length, self.takes_images = entry.id, entry.max_model_len, None
        with contextlib.suppress(OutlastError):  # OpenAI's routes do not say, and not every server has Ollama's
            details = self._decode(self._client.read("/api/show", {"model": self.name}), _Details)
            self.takes_images = "vision" in details.capabilities

    def image_part(self, data: bytes) -> Part:
        from PIL import Image

        from outlast.frontend.images.decoding import open_image

        if len(data) > _MAX_IMAGE_BYTES:
            image = open_image(data)
            image.thumbnail(_SCALED_IMAGE_SIZE)
            image.save(scaled := io.BytesIO(), "JPEG", quality=90)
            data = scaled.getvalue()
        media_type = Image.open(io.BytesIO(data)).get_format_mimetype()
        return {
            "type": "image_url",
            "image_url": {"url": f"data:{media_type};base64,{base64.b64encode(data).decode()}"},
        }

    def answer(self, messages: list[Message], seed: int) -> Generator[Delta, None, None]:
        body = {"model": self.name, "messages": messages, "seed": seed, **self._fields}
        has_finished = False
        with contextlib.closing(self._client.events("/v1/chat/completions", body)) as events:
            for chunk in (self._decode(data, _Chunk) for data in events if data != b"[DONE]"):
                if chunk.error:
                    raise ServerError(f"The server could not finish the answer: {message_of(chunk.error)}")
                choice = chunk.choices[0] if chunk.choices else _Choice()
                has_finished |= bool(choice.finish_reason)
                yield Delta(
                    choice.delta.reasoning or choice.delta.reasoning_content or "",
                    choice.delta.content or "",
                    choice.finish_reason,
                    Usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) if chunk.usage else None,
                )
        if not has_finished:
            raise self._client.lost_connection()

    def _entries(self) -> dict[str, _Entry]:
        listing = self._decode(self._client.read("/v1/models"), _Listing)
        return {entry.id: entry for entry in listing.data if "generate" in entry.tasks}

    def _decode(self, data: bytes, kind: type[Body]) -> Body:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ServerError(f"{self._client.address} does not answer as OpenAI's API does: {error}.") from None


@contextlib.contextmanager
def connect(url: str, args: EngineArgs, options: ChatOptions) -> Iterator[RemoteModel]:
    api_key = options.api_key or os.environ.get("VLLM_API_KEY", "")
    with contextlib.closing(Client(url, api_key.strip())) as client:
        yield RemoteModel(client, args, options)
