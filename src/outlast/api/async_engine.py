"""`AsyncLLMEngine`. It is tied to no event loop, so several loops may use it, even at the same time."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any, Self

from outlast.api import pooling
from outlast.api.args import EngineArgs
from outlast.api.base import EngineHandle, copy_params, ignore, listed_ids, refuse_prompt_adapter
from outlast.api.prompts import PromptType, gather_prompt, prompt_of
from outlast.api.resolving import settings
from outlast.common.errors import EngineGenerateError
from outlast.engine.core import Engine, ModelConfig
from outlast.frontend.outputs.types import RequestOutput
from outlast.frontend.pooling.outputs import PoolingRequestOutput
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.sampling_params import SamplingParams


class AsyncLLMEngine(EngineHandle):
    def __init__(self, engine_args: EngineArgs) -> None:
        self._engine = Engine(settings.resolve(engine_args))
        self._last_params = SamplingParams()

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        """Builds an engine. The last two arguments are ignored: there is no loop to start and no usage reporting."""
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
        """Streams a request's outputs. The first iteration submits it, and cancelling or closing aborts it."""
        # vLLM 0.4 had prompt_token_ids fourth, and the adapter fifth.
        if isinstance(lora_request, list):
            prompt_token_ids, lora_request = lora_request, None
        if trace_headers is not None and not isinstance(trace_headers, Mapping):
            lora_request, trace_headers = trace_headers, None
        refuse_prompt_adapter(prompt_adapter_request)
        ignore(trace_headers=trace_headers, data_parallel_rank=data_parallel_rank)
        given = gather_prompt(prompt, inputs, prompt_token_ids, multi_modal_data)
        params = self._engine.processor.default_params() if sampling_params is None else sampling_params
        own, add_special = self._last_params, True
        if tokenization_kwargs or not _are_equal(params, own):  # a flood of requests mostly shares one copy
            own, add_special = copy_params(params, tokenization_kwargs)
            self._last_params = own
        ready = prompt_of(given, add_special_tokens=add_special, lora_request=lora_request)
        ready.request_id, ready.priority = str(request_id), priority
        stream = self._engine.submit_unprepared(ready, own)
        try:
            while not stream.ended:
                yield await stream.next()
        finally:
            stream.close()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str = "",
        lora_request: Any = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yields a text's embedding or its classes' probabilities, once. An aborted request yields nothing."""
        ignore(trace_headers=trace_headers)
        fields = {"request_id": str(request_id), "priority": priority, "lora_request": lora_request}
        request = pooling.prepare_one(self._engine, prompt, pooling_params, tokenization_kwargs, **fields)
        stream = self._engine.submit(request)
        try:
            await stream.next()
        finally:
            stream.close()
        try:
            output = stream.pooled()
        except EngineGenerateError:  # it was aborted
            return
        yield output

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.supported_tasks

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends every stream that has one of these ids, with the finish reason "abort"."""
        for each in listed_ids(request_id):
            self._engine.abort(each)

    async def check_health(self) -> None:
        if error := self._engine.error:
            raise error

    async def reset_prefix_cache(self) -> bool:
        return self._engine.processor.reset_prefix_cache()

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


def _are_equal(given: object, own: SamplingParams) -> bool:
    try:
        return isinstance(given, SamplingParams) and vars(given) == vars(own)
    except (ValueError, RuntimeError):  # a field holds an array or a tensor
        return False


def _as_coroutine(plain: Any) -> Any:
    """Returns a proxy that shares the object's state and is also a finished coroutine whose result is the object."""

    def result(_: object) -> Generator[None, None, Any]:
        yield from ()
        return plain

    methods = {
        "__await__": result,
        "send": lambda proxy, value: next(result(proxy)),
        "throw": lambda proxy, *error: result(proxy).throw(*error),
        "close": lambda proxy: None,
        "__reduce_ex__": lambda proxy, protocol: (next, (iter([plain]),)),  # pickles and copies as the plain one
    }
    proxy: Any = object.__new__(type(type(plain).__name__, (type(plain),), methods))
    object.__setattr__(proxy, "__dict__", plain.__dict__)
    return proxy
