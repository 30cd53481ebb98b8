"""What every route needs: the engine, the options, and the step from a body to the engine's own types."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.sampling_params import RequestOutputKind
from outlast.common.structured import REQUEST_CONSTRAINT_FIELDS, StructuredOutputsParams, constraint_in
from outlast.engine.core import Engine
from outlast.inputs.adapters import LoRARequest
from outlast.inputs.chat import Chat
from outlast.inputs.prompts import Prompt, encode
from outlast.inputs.rules import Terms
from outlast.server import llama_cpp
from outlast.server.errors import HttpError
from outlast.server.guards import HOLD_BYTES, TENANT
from outlast.server.options import ServerOptions
from outlast.server.schemas import ConstraintFields, GenerationBody, SamplingFields, TemplateFields
from outlast.server.unused_fields import account_for_unused

Result = TypeVar("Result")
_MAX_TOKENIZE_BYTES = 2_000_000


class Service:
    def __init__(self, engine: Engine, options: ServerOptions, names: str | list[str] | None) -> None:
        self.engine, self.options = engine, options
        self.names = [names] if isinstance(names, str) else names or [os.fspath(engine.model_config.model)]
        self.is_draining = False
        self.created = int(time.time())
        self.adapters: dict[str, LoRARequest] = {}
        # Few, since a decoded picture can be large; and apart, so that text does not wait behind pictures.
        self._picture_threads = ThreadPoolExecutor(2, "outlast-pictures")
        self._grammar_threads = ThreadPoolExecutor(2, "outlast-grammars")

    def add_adapter(self, name: str, path: str) -> None:
        adapter = LoRARequest(checks.text("lora_name", name, 1024), 1, checks.text("lora_path", path, 4096))
        self.engine.settings.adapters.resolve(adapter)
        if not name or name in self.names or self.adapters.setdefault(name, adapter) is not adapter:
            checks.refuse("lora_name", "a name that no model or adapter has yet", name)

    async def with_pictures(self, http: Request, prompt: Prompt, work: Callable[[Prompt], Result]) -> Result:
        """Reads the prompt's URLs, and then does `work`, which may block."""
        images = await self.engine.settings.media.read_all(prompt.images, http.scope[HOLD_BYTES])
        threads = self._picture_threads if images else None
        return await asyncio.get_running_loop().run_in_executor(
            threads, work, dataclasses.replace(prompt, images=images, tenant=http.scope.get(TENANT, 0))
        )

    async def constraint(self, http: Request, body: ConstraintFields) -> StructuredOutputsParams | None:
        """The body's own, as a grammar that has been checked."""
        if all(getattr(body, name) is None for name in REQUEST_CONSTRAINT_FIELDS):
            return None
        found = await asyncio.to_thread(constraint_in, vars(body))
        return found and await self.checked(
            http, await asyncio.to_thread(self.engine.rule_book.lark_of, found[1]), found[0]
        )

    async def checked(self, http: Request, grammar: str, parameter: str) -> StructuredOutputsParams:
        """New grammars have threads of their own, so that a flood of bad ones delays nothing else."""
        grammars, tenant = self.engine.rule_book.grammars, http.scope.get(TENANT, 0)
        threads = None if grammars.is_known(grammar, tenant) else self._grammar_threads
        lark = await asyncio.get_running_loop().run_in_executor(threads, grammars.check, grammar, parameter, tenant)
        return StructuredOutputsParams(grammar=lark)

    async def token_ids(self, http: Request, given: Prompt) -> list[int]:
        """Of a prompt that may be longer than the context."""
        book = self.engine.rule_book

        def work(prompt: Prompt) -> list[int]:
            if (size := len(checks.text("prompt", prompt.text).encode())) > _MAX_TOKENIZE_BYTES:
                checks.refuse("prompt", f"at most {_MAX_TOKENIZE_BYTES:,} bytes of UTF-8", size)
            ids = encode(prompt, book.tokenizer)
            if book.vision and prompt.images:
                ids, _ = book.vision.expand(ids, book.vision.lay_out(prompt, book.max_model_len))
            return ids

        return await self.with_pictures(http, given, work)

    def check_health(self) -> None:
        if error := self.engine.error:
            raise error

    def check_open(self) -> None:
        if self.is_draining:
            raise HttpError(503, "The server is shutting down. Try again.", headers={"Connection": "close"})

    def check_ready(self) -> None:
        self.check_open()
        self.check_health()

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names and asked not in self.adapters:
            raise HttpError(
                404, f"The model `{asked[:200]}` does not exist. This server has `{self.names[0]}`.", "model"
            )
        return asked or self.names[0]

    def tokens_as_ids(self, body: GenerationBody) -> bool:
        asked = body.return_tokens_as_token_ids
        return self.options.return_tokens_as_token_ids if asked is None else asked

    def terms(self, body: GenerationBody, *, default_max_tokens: int | None, **own: Any) -> Terms:
        """`own` holds the fields that the route spells in its own way."""
        account_for_unused(body)
        if body.stream_options and not body.stream:
            raise InvalidInputError("stream_options needs stream to be true.", "stream_options")
        given = {name: getattr(body, name) for name in SamplingFields.model_fields}
        if body.max_completion_tokens is not None:
            given["max_tokens"] = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
        given |= llama_cpp.sampling_fields(body) | own
        if given["logprob_token_ids"]:
            if given["logprobs"] is None:
                raise InvalidInputError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
            given["logprobs"] = None
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        params = self.engine.default_params({"max_tokens": default_max_tokens}, output_kind=kind, **given)
        if (params.max_tokens or 0) >= self.engine.model_config.max_model_len:
            params.max_tokens = None  # only the context limits it
        return Terms(params, penalty_window=llama_cpp.penalty_window(body))

    def render_chat(
        self, messages: list[dict[str, Any]], fields: TemplateFields, add_special: bool | None
    ) -> tuple[Chat, Prompt]:
        account_for_unused(fields)
        effort = fields.reasoning_effort
        variables: dict[str, Any] = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        variables |= fields.chat_template_kwargs or {}
        template = variables.pop("chat_template", fields.chat_template)
        if template is not None and not self.options.trust_request_chat_template:
            raise InvalidInputError(
                "A request may bring its own chat_template only if the server has --trust-request-chat-template.",
                "chat_template",
            )
        if fields.mm_processor_kwargs and not self.options.trust_request_mm_kwargs:
            raise InvalidInputError("The server has --no-trust-request-mm-kwargs.", "mm_processor_kwargs")
        continues, opens = bool(fields.continue_final_message), fields.add_generation_prompt
        chat = Chat(
            messages=messages,
            template=template or self.options.chat_template,
            template_kwargs=variables,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
            tools=fields.tools or None,
            documents=fields.documents,
            image_options=fields.mm_processor_kwargs,
        )
        prompt = self.engine.render(chat)
        prompt.add_special_tokens = bool(add_special)
        return chat, prompt


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceOf = Annotated[Service, Depends(_service)]
