"""What every route needs: the engine, the options, and the step from a body to the engine's own types."""

import os
import time
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.sampling_params import RequestOutputKind, SamplingParams
from outlast.engine.core import Engine
from outlast.inputs.chat import Chat
from outlast.inputs.prompts import Prompt
from outlast.server.errors import HttpError
from outlast.server.options import ServerOptions
from outlast.server.schemas import ConstraintFields, GenerationBody, SamplingFields, TemplateFields


def read_chat_template(given: str | None) -> str | None:
    if given is None or "{" in given:
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"chat_template is neither a template nor a readable file: {error}") from None


class Service:
    def __init__(self, engine: Engine, options: ServerOptions, names: str | list[str] | None) -> None:
        self.engine, self.options = engine, options
        self.names = [names] if isinstance(names, str) else names or [os.fspath(engine.model_config.model)]
        self.created = int(time.time())

    def check_health(self) -> None:
        if error := self.engine.error:
            raise error

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            raise HttpError(
                404, f"The model `{asked[:200]}` does not exist. This server has `{self.names[0]}`.", "model"
            )
        return asked or self.names[0]

    def tokens_as_ids(self, body: GenerationBody) -> bool:
        asked = body.return_tokens_as_token_ids
        return self.options.return_tokens_as_token_ids if asked is None else asked

    def sampling_params(self, body: GenerationBody, *, default_max_tokens: int | None, **own: Any) -> SamplingParams:
        """`own` holds the fields that the route spells in its own way."""
        for name in ConstraintFields.model_fields:
            if getattr(body, name) not in (None, {"type": "text"}):
                checks.unsupported(name, "structured output")
        if body.stream_options and not body.stream:
            raise InvalidInputError("stream_options needs stream to be true.", "stream_options")
        given = {name: getattr(body, name) for name in SamplingFields.model_fields} | own
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        params = self.engine.default_params({"max_tokens": default_max_tokens}, output_kind=kind, **given)
        limit = self.engine.model_config.max_model_len
        if (given["max_tokens"] or 0) > limit:
            raise InvalidInputError(
                f"This model's maximum context length is {limit} tokens, and max_tokens asks for more.", "max_tokens"
            )
        return params

    def render_chat(self, messages: list[dict[str, Any]], fields: TemplateFields, add_special: bool | None) -> Prompt:
        variables = dict(fields.chat_template_kwargs or {})
        template = variables.pop("chat_template", fields.chat_template)
        if template is not None and not self.options.trust_request_chat_template:
            raise InvalidInputError(
                "A request may bring its own chat_template only if the server has --trust-request-chat-template.",
                "chat_template",
            )
        if fields.mm_processor_kwargs:
            checks.unsupported("mm_processor_kwargs", "vision models")
        continues, opens = bool(fields.continue_final_message), fields.add_generation_prompt
        prompt = Chat(
            messages=messages,
            template=template or self.options.chat_template,
            template_kwargs=variables,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
            tools=fields.tools or None,
            documents=fields.documents,
        ).render(self.engine.tokenizer)
        prompt.add_special_tokens = bool(add_special)
        return prompt


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceOf = Annotated[Service, Depends(_service)]
