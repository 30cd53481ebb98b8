"""Runs the prompts of one HTTP request, and sends the reply whole or as events. The same for every protocol."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any, Protocol

from fastapi import Request, Response

from outlast.common import checks
from outlast.common.errors import OutlastError
from outlast.engine.stream import Stream, next_outputs
from outlast.inputs.prompts import Prompt, refuse_length
from outlast.inputs.rules import Terms
from outlast.outputs.types import CompletionOutput, RequestOutput
from outlast.server.errors import error_body
from outlast.server.responses import DONE, KEEP_ALIVE, EventStream, Json, event
from outlast.server.schemas import GenerationBody
from outlast.server.service import Service

MAX_SEQUENCES = 4096  # prompts times choices, in one request
_KEEP_ALIVE_S = 1.0


class Dialect(Protocol):
    """How a route writes its choices. `index` counts across the prompts."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, result: RequestOutput, output: CompletionOutput) -> dict[str, Any]: ...

    def extras(self, result: RequestOutput) -> dict[str, Any]:
        """Further top-level fields, from the first output."""

    def chunks(self, index: int, result: RequestOutput, output: CompletionOutput) -> Iterable[dict[str, Any]]: ...


class Generation:
    def __init__(self, service: Service, http: Request, body: GenerationBody, terms: Terms, dialect: Dialect) -> None:
        self._service, self._body, self._terms, self._dialect = service, body, terms, dialect
        self._prompts: list[Prompt] = []
        self._priority = checks.integer("priority", body.priority or 0, -(2**63), 2**63 - 1)
        given_id = checks.text("request_id", http.headers.get("x-request-id") or body.request_id or "", 1024)
        self._head = {
            "id": f"{dialect.id_prefix}-{given_id or uuid.uuid4().hex}",
            "object": dialect.chunk_object if body.stream else dialect.whole_object,
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }
        self._adapter = service.adapters.get(body.model or "")
        self._counted: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def check(self, prompts: list[Prompt]) -> None:
        """Blocks, so it runs off the loop. With this done first, bad input gets its status before any event."""
        engine, params = self._service.engine, self._terms.params
        if (sequences := len(prompts) * params.width) > MAX_SEQUENCES:
            checks.refuse("prompt", f"at most {MAX_SEQUENCES:,} sequences, counting each of n", sequences)
        for prompt in prompts:
            prompt.cache_salt, prompt.lora_request = self._body.cache_salt, self._adapter
        longest_first = sorted(range(len(prompts)), key=lambda at: -prompts[at].size)  # the likeliest to be refused
        checked = {at: engine.check(prompts[at], self._terms) for at in longest_first}
        self._prompts = [checked[at] for at in range(len(prompts))]
        # A waiting request keeps its pictures as they came, which is smaller.
        sizes = [len(engine.check_pictures(prompt, self._terms)[1]) for prompt in self._prompts]
        limit = engine.model_config.max_model_len
        if limit in sizes and self._body.max_tokens != 0 and params.truncate_prompt_tokens is None:
            refuse_length(str(limit), limit)
        # The reply holds every prompt's results at once, and repeats the prompt's for each choice.
        answers = sum(min(params.max_tokens or limit, limit - size) for size in sizes)
        engine.rule_book.check_logprob_entries(params, prompt_tokens=sum(sizes) * params.n, output_tokens=answers)

    async def respond(self) -> Response:
        self._service.check_health()
        if self._body.stream:
            return EventStream(self._events())
        with self._submitted() as streams:
            results = [await stream.next() for stream in streams]
        return await asyncio.to_thread(self._whole, results)

    @contextlib.contextmanager
    def _submitted(self) -> Iterator[list[Stream]]:
        engine, request_id = self._service.engine, str(self._head["id"])
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(
                    contextlib.closing(engine.submit(prompt, self._terms, request_id, priority=self._priority))
                )
                for prompt in self._prompts
            ]

    def _whole(self, results: list[RequestOutput]) -> Response:
        choices = [
            self._dialect.whole(index, result, output)
            for number, result in enumerate(results)
            for index, output in self._count(number, result)
        ]
        return Json(self._head | {"choices": choices, "usage": self._usage()} | self._dialect.extras(results[0]))

    async def _events(self) -> AsyncGenerator[bytes, None]:
        options = self._body.stream_options
        try:
            with self._submitted() as streams:
                waiting = dict(enumerate(streams))
                while waiting:
                    news = await _news(waiting)
                    yield b"".join(part for item in news for part in self._chunk_events(*item)) or KEEP_ALIVE
            if options and options.include_usage:
                yield event(self._head | {"choices": [], "usage": self._usage()})
        except OutlastError as error:
            yield event(error_body(error))
        yield DONE

    def _chunk_events(self, number: int, result: RequestOutput) -> Iterator[bytes]:
        options = self._body.stream_options
        extras = {} if self._counted else self._dialect.extras(result)
        for index, output in self._count(number, result):
            for choice in self._dialect.chunks(index, result, output):
                chunk = self._head | {"choices": [choice]} | extras
                if options and options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                yield event(chunk)
                extras = {}

    def _count(self, number: int, result: RequestOutput) -> Iterator[tuple[int, CompletionOutput]]:
        """Adds a result to the usage, and numbers its outputs."""
        if number not in self._counted:
            self._counted.add(number)
            self._prompt_tokens += len(result.prompt_token_ids)
            self._cached_tokens += result.num_cached_tokens or 0
        for output in result.outputs:
            if self._body.max_tokens == 0:  # the engine had to draw one token to get through the prompt
                logprobs: list[Any] | None = None if output.logprobs is None else []
                output = CompletionOutput(output.index, "", [], None, logprobs, "length")
            self._completion_tokens += len(output.token_ids)
            yield number * self._terms.params.n + output.index, output

    def _usage(self) -> dict[str, Any]:
        detailed = self._service.options.enable_prompt_tokens_details
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens} if detailed else None,
        }


async def _news(streams: dict[int, Stream]) -> list[tuple[int, RequestOutput]]:
    """Empty after a silent second. Streams that end are removed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_KEEP_ALIVE_S):
            outputs = await next_outputs(streams.values())
            news = [(number, outputs[stream]) for number, stream in streams.items() if stream in outputs]
            for number, output in news:
                if output.finished:
                    del streams[number]
            return news
    return []
