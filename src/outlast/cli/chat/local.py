"""A model that runs in this process's own engine."""

import contextlib
from collections.abc import Callable, Generator, Iterator

from outlast.api.args import EngineArgs
from outlast.api.resolving import settings
from outlast.cli.chat.model import Delta, Message, Part, TooLongError, Usage
from outlast.cli.chat.options import ChatOptions
from outlast.common.errors import InvalidInputError
from outlast.engine.core import Engine
from outlast.engine.stream import StreamGroup
from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.sampling_params import RequestOutputKind


class LocalModel:
    def __init__(self, engine: Engine, options: ChatOptions) -> None:
        self.name = engine.model_config.model
        self.context_length: int | None = engine.model_config.max_model_len
        self.takes_images: bool | None = bool(engine.processor.images)
        self._engine = engine
        self._params = engine.processor.default_params(
            {"temperature": 0.6, "top_p": 0.9, "max_tokens": None},
            temperature=options.temperature,
            max_tokens=options.max_tokens,
            output_kind=RequestOutputKind.DELTA,
        )

    def names(self) -> list[str]:
        return [self.name]

    def switch(self, name: str) -> None:
        if name != self.name:
            raise InvalidInputError("This chat has loaded one model. With --url it can switch among a server's.")

    def image_part(self, data: bytes) -> Part:
        return {"type": "image", "image": data}

    def answer(self, messages: list[Message], seed: int) -> Generator[Delta, None, None]:
        chat = Chat(messages=messages, request_id="chat", seed=seed, parses_reply=True)
        try:
            request = self._engine.processor.prepare(chat, self._params)
        except InvalidInputError as error:
            if error.parameter == "prompt":
                raise TooLongError(str(error)) from None
            raise
        reply, tokens = Reply(request.output.reply or ReplyFormat()), 0
        with contextlib.closing(StreamGroup()) as group:
            group.add(self._engine.submit(request))
            for output in (output for _, result in group.drain() if result for output in result.outputs):
                events = reply.read(output.text, output.finish_reason)
                tokens += len(output.token_ids)
                yield Delta(
                    "".join(event.text for event in events if event.block.kind == "reasoning"),
                    "".join(event.text for event in events if event.block.kind == "text"),
                    output.finish_reason,
                    Usage(request.sequence.prompt_length, tokens),
                )


@contextlib.contextmanager
def load(args: EngineArgs, options: ChatOptions, meanwhile: Callable[[], object]) -> Iterator[LocalModel]:
    resolved = settings.resolve(args)
    resolved.require("generate")
    with Engine(resolved, meanwhile=meanwhile) as engine:
        yield LocalModel(engine, options)
