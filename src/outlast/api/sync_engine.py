"""`LLMEngine`: add requests, then call `step` for their outputs."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from outlast.api import pooling
from outlast.api.args import EngineArgs
from outlast.api.base import EngineHandle, copy_params, ignore, listed_ids, refuse_prompt_adapter
from outlast.api.prompts import PromptType, gather_prompt, prompt_of
from outlast.api.resolving import settings
from outlast.common import checks
from outlast.common.errors import OutlastError
from outlast.engine.core import Engine, ModelConfig
from outlast.engine.stream import Stream, StreamGroup
from outlast.frontend.outputs.types import RequestOutput
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.sampling_params import SamplingParams


class LLMEngine(EngineHandle):
    """A synchronous engine, not thread-safe. The worker runs ahead of `step`, so an output may add several tokens."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._engine = Engine(settings.resolve(engine_args))
        self._group = StreamGroup()
        self._by_id: dict[str, set[Stream]] = {}
        self._outputs: list[Any] = []  # already polled when `step` raised, so kept for the next call

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType | None = None,
        params: SamplingParams | PoolingParams | None = None,
        arrival_time: float | None = None,
        lora_request: Any = None,
        *,
        inputs: PromptType | None = None,
        sampling_params: SamplingParams | None = None,
        prompt_token_ids: list[int] | None = None,
        multi_modal_data: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        prompt_adapter_request: Any = None,
        priority: int = 0,
    ) -> str:
        """Queues a request and returns its id. Raises at once if the request is invalid."""
        if isinstance(arrival_time, list):  # vLLM 0.4 had prompt_token_ids fourth
            prompt_token_ids, arrival_time = arrival_time, None
        refuse_prompt_adapter(prompt_adapter_request)
        ignore(trace_headers=trace_headers)
        engine = self._engine
        given = gather_prompt(prompt, inputs, prompt_token_ids, multi_modal_data)
        params = params or sampling_params or engine.processor.default_params()
        fields = {"request_id": str(request_id), "priority": priority, "lora_request": lora_request}
        if isinstance(params, PoolingParams):
            request = pooling.prepare_one(engine, given, params, tokenization_kwargs, **fields)
        else:
            own, add_special = copy_params(params, tokenization_kwargs)
            request = engine.processor.prepare(prompt_of(given, add_special_tokens=add_special, **fields), own)
        stream = engine.submit(request, arrival_time=checks.number("arrival_time", arrival_time or 0, 0))
        self._group.add(stream)
        self._by_id.setdefault(request.request_id, set()).add(stream)
        return request.request_id

    def step(self) -> list[RequestOutput]:
        """Waits for outputs. A failed request raises here once, and the next call goes on with the others.

        A pooling model's outputs are `PoolingRequestOutput`s.
        """
        while self._group.open and not self._outputs:
            for stream in self._group.wait():
                try:
                    if output := self._group.poll(stream):
                        self._outputs.append(stream.pooled() if self._engine.settings.pooling else output)
                except OutlastError as error:
                    error.add_note(f"The request's id is {stream.request.input.request_id!r}.")
                    raise
                finally:
                    if stream.ended:
                        self._forget(stream)
        outputs, self._outputs = self._outputs, []
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Aborts requests. As in vLLM, they give no further output."""
        for request_id in listed_ids(request_ids):
            for stream in self._by_id.pop(request_id, ()):
                self._group.remove(stream)

    def has_unfinished_requests(self) -> bool:
        return bool(self._group.open or self._outputs)

    def get_num_unfinished_requests(self) -> int:
        return len(self._group.open)

    def add_lora(self, lora_request: object) -> bool:
        """Checks the adapter now. It is loaded when a request needs it."""
        self._engine.settings.adapters.resolve(lora_request)
        return True

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def reset_prefix_cache(self) -> bool:
        return self._engine.processor.reset_prefix_cache()

    def _forget(self, stream: Stream) -> None:
        streams = self._by_id.get(stream.request.input.request_id, set())
        streams.discard(stream)
        if not streams:
            self._by_id.pop(stream.request.input.request_id, None)
