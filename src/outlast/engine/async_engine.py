"""`AsyncLLMEngine`. It belongs to no event loop: any may use it, one after another or at once."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any, NoReturn, Self

from outlast.common import checks
from outlast.common.sampling_params import SamplingParams
from outlast.engine.args import EngineArgs
from outlast.engine.base import EngineHandle, gather_prompt, gather_terms, ignore, refuse_prompt_adapter
from outlast.engine.core import Engine, ModelConfig
from outlast.inputs.prompts import Prompt, PromptType
from outlast.inputs.rules import Terms
from outlast.outputs.types import RequestOutput


class AsyncLLMEngine(EngineHandle):
    def __init__(self, engine_args: EngineArgs) -> None:
        self._engine = Engine(engine_args)
        self._last_terms = Terms(SamplingParams())

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        """There is no loop to start and no usage is reported, so the last two change nothing."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType | None = None,
        sampling_params: SamplingParams | None = None,
        request_id: str = "",
        lora_request: Any = None,
        trace_headers: Mapping[str, str] | None = None,
        prompt_adapter_request: Any = None,
        priority: int = 0,
        *,
        inputs: PromptType | None = None,
        prompt_token_ids: list[int] | None = None,
        multi_modal_data: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Nothing happens until this is iterated. Cancelling or closing it aborts the request."""
        # vLLM 0.4 had prompt_token_ids fourth, and the adapter fifth.
        if isinstance(lora_request, list):
            prompt_token_ids, lora_request = lora_request, None
        if trace_headers is not None and not isinstance(trace_headers, Mapping):
            lora_request, trace_headers = trace_headers, None
        refuse_prompt_adapter(prompt_adapter_request)
        ignore(trace_headers=trace_headers, data_parallel_rank=data_parallel_rank)
        given = gather_prompt(prompt, inputs, prompt_token_ids, multi_modal_data)
        params = self._engine.default_params() if sampling_params is None else sampling_params
        terms, add_special = self._last_terms, True
        if tokenization_kwargs or not terms.stand_for(params):  # a flood mostly repeats its parameters
            terms, add_special = gather_terms(params, tokenization_kwargs)
            self._last_terms = terms
        ready = Prompt.of(given, add_special_tokens=add_special, lora_request=lora_request)
        stream = self._engine.submit(ready, terms, request_id, priority=priority)
        try:
            while not stream.ended:
                yield await stream.next()
        finally:
            stream.close()

    def encode(self, *args: object, **kwargs: object) -> NoReturn:
        checks.unsupported("encode", "embeddings")

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each stream with this id ends with the finish reason "abort"."""
        self._engine.abort(request_id)

    async def check_health(self) -> None:
        if error := self._engine.error:
            raise error

    async def reset_prefix_cache(self) -> bool:
        self._engine.reset_prefix_cache()
        return True

    async def add_lora(self, lora_request: object) -> bool:
        """Checks the adapter now. It is loaded when a request needs it."""
        await asyncio.to_thread(self._engine.settings.adapters.resolve, lora_request)
        return True

    def get_tokenizer(self, lora_request: object = None) -> Any:
        """The tokenizer, which may also be awaited: older versions of vLLM had a coroutine here."""
        return self._awaitable_tokenizer

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    @property
    def is_running(self) -> bool:
        return not self._engine.is_shut_down

    @property
    def is_stopped(self) -> bool:
        return self._engine.is_shut_down

    @property
    def errored(self) -> bool:
        return self._engine.error is not None

    @property
    def dead_error(self) -> Exception | None:
        return self._engine.error

    @functools.cached_property
    def _awaitable_tokenizer(self) -> Any:
        return _as_coroutine(self.tokenizer)


def _as_coroutine(plain: Any) -> Any:
    """A twin that shares the object's state and is also a finished coroutine, whose result is the object."""

    def result(_: object) -> Generator[None, None, Any]:
        yield from ()
        return plain

    methods = {
        "__await__": result,
        "send": lambda twin, value: next(result(twin)),
        "throw": lambda twin, *error: result(twin).throw(*error),
        "close": lambda twin: None,
        "__reduce_ex__": lambda twin, protocol: (next, (iter([plain]),)),  # pickles and copies as the plain one
    }
    twin: Any = object.__new__(type(type(plain).__name__, (type(plain),), methods))
    object.__setattr__(twin, "__dict__", plain.__dict__)
    return twin
