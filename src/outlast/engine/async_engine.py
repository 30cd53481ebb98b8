"""`AsyncLLMEngine`. It belongs to no event loop: any may use it, one after another or at once."""

from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from outlast.common.sampling_params import SamplingParams
from outlast.engine.args import EngineArgs
from outlast.engine.core import Engine, ModelConfig
from outlast.engine.stats import EngineStats
from outlast.inputs.prompts import PromptType
from outlast.outputs.types import RequestOutput


class AsyncLLMEngine:
    def __init__(self, engine_args: EngineArgs) -> None:
        self._engine = Engine(engine_args)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self, prompt: PromptType, sampling_params: SamplingParams, request_id: str, *, priority: int = 0
    ) -> AsyncGenerator[RequestOutput, None]:
        """Nothing happens until this is iterated. Cancelling or closing it aborts the request."""
        stream = self._engine.submit(prompt, sampling_params, request_id, priority=priority)
        try:
            while not stream.ended:
                yield await stream.next()
        finally:
            stream.close()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each stream with this id ends with the finish reason "abort"."""
        for one in [request_id] if isinstance(request_id, str) else request_id:
            self._engine.abort(one)

    async def check_health(self) -> None:
        if error := self._engine.error:
            raise error

    def get_tokenizer(self) -> Any:
        return self._engine.tokenizer.public

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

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

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Returns the worker, the threads and the memory. Open requests fail with EngineDeadError."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
