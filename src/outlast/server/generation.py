"""Runs the prompts of one HTTP request, and sends the reply whole or as events. The same for every protocol."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import Request, Response

from outlast.common import checks
from outlast.common.errors import OutlastError
from outlast.engine.stream import Stream, next_outputs
from outlast.inputs.prompts import Prompt, refuse_length
from outlast.inputs.rules import Terms
from outlast.outputs.types import CompletionOutput, RequestOutput
from outlast.server.guards import TENANT
from outlast.server.schemas import CompletionBody, GenerationBody
from outlast.server.sending import KEEP_ALIVE, EventStream, Json
from outlast.server.service import Service

MAX_SEQUENCES = 4096  # prompts times choices, in one request
_KEEP_ALIVE_S = 1.0


@dataclass(frozen=True, slots=True)
class Piece:
    """One choice, or in a stream the news of one. `index` counts across the prompts."""

    index: int
    result: RequestOutput
    output: CompletionOutput


class Writer(Protocol):
    """A protocol's way to send a reply."""

    def whole(self, pieces: list[Piece]) -> dict[str, Any]: ...

    def events(self, piece: Piece) -> Iterable[bytes]: ...

    def last_events(self, error: OutlastError | None) -> Iterable[bytes]: ...


class Generation:
    def __init__(self, service: Service, http: Request, body: GenerationBody, terms: Terms, id_prefix: str) -> None:
        self._service, self._body, self._terms = service, body, terms
        self._prompts: list[Prompt] = []
        self._priority = checks.integer("priority", body.priority or 0, -(2**63), 2**63 - 1)
        given_id = checks.text("request_id", http.headers.get("x-request-id") or body.request_id or "", 1024)
        self.id, self.created = f"{id_prefix}{given_id or uuid.uuid4().hex}", int(time.time())
        self.model = service.model_name(body.model)
        self._adapter = service.adapters.get(body.model or "")
        self._share = service.engine.new_share(http.scope.get(TENANT, 0))
        self.max_tokens = terms.params.max_tokens
        self._is_echo_only = isinstance(body, CompletionBody) and body.max_tokens == 0
        self._counted: set[int] = set()
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0

    def check(self, prompts: list[Prompt]) -> None:
        """Blocks, so it runs off the loop. With this done first, bad input gets its status before any event."""
        engine, params = self._service.engine, self._terms.params
        if (sequences := len(prompts) * params.width) > MAX_SEQUENCES:
            checks.refuse("prompt", f"at most {MAX_SEQUENCES:,} sequences, counting each of n", sequences)
        for prompt in prompts:
            prompt.cache_salt, prompt.lora_request, prompt.tenant = (
                self._body.cache_salt,
                self._adapter,
                self._share.tenant,
            )
        longest_first = sorted(range(len(prompts)), key=lambda at: -prompts[at].size)  # the likeliest to be refused
        checked = {at: engine.check(prompts[at], self._terms) for at in longest_first}
        self._prompts = [checked[at] for at in range(len(prompts))]
        # A waiting request keeps its pictures as they came, which is smaller.
        sizes = [len(engine.check_pictures(prompt, self._terms)[1]) for prompt in self._prompts]
        limit = engine.model_config.max_model_len
        if limit in sizes and not self._is_echo_only and params.truncate_prompt_tokens is None:
            refuse_length(str(limit), limit)
        # The reply holds every prompt's results at once, and repeats the prompt's for each choice.
        # A lone prompt with no max_tokens is answered as far as its results fit.
        answers = sum(min(params.max_tokens or (limit if len(sizes) > 1 else 1), limit - size) for size in sizes)
        engine.rule_book.check_logprob_entries(params, prompt_tokens=sum(sizes) * params.n, output_tokens=answers)

    async def respond(self, writer: Writer) -> Response:
        self._service.check_health()
        if self._body.stream:
            return EventStream(self._events(writer))
        with self._submitted() as streams:
            results = [await stream.next() for stream in streams]
        pieces = [piece for number, result in enumerate(results) for piece in self._count(number, result)]
        return await asyncio.to_thread(lambda: Json(writer.whole(pieces)))

    @contextlib.contextmanager
    def _submitted(self) -> Iterator[list[Stream]]:
        engine = self._service.engine
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(
                    contextlib.closing(
                        engine.submit(prompt, self._terms, self.id, priority=self._priority, share=self._share)
                    )
                )
                for prompt in self._prompts
            ]

    async def _events(self, writer: Writer) -> AsyncGenerator[bytes, None]:
        failure = None
        try:
            with self._submitted() as streams:
                waiting = dict(enumerate(streams))
                while waiting:
                    news = await _news(waiting)
                    pieces = (piece for item in news for piece in self._count(*item))
                    yield b"".join(part for piece in pieces for part in writer.events(piece)) or KEEP_ALIVE
        except OutlastError as error:
            failure = error
        yield b"".join(writer.last_events(failure))

    def _count(self, number: int, result: RequestOutput) -> Iterator[Piece]:
        """Adds a result to the usage, and numbers its outputs."""
        if number not in self._counted:
            self._counted.add(number)
            self.prompt_tokens += len(result.prompt_token_ids)
            self.cached_tokens += result.num_cached_tokens or 0
        for output in result.outputs:
            if self._is_echo_only:  # the engine had to draw one token to get through the prompt
                logprobs: list[Any] | None = None if output.logprobs is None else []
                output = CompletionOutput(output.index, "", [], None, logprobs, "length")
            self.completion_tokens += len(output.token_ids)
            yield Piece(number * self._terms.params.n + output.index, result, output)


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
