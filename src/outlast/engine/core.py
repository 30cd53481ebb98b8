"""The engine core behind the public classes, the server and batch jobs."""

import copy
import functools
import os
import random
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from outlast.common.errors import EngineDeadError
from outlast.common.garbage import collector_paused
from outlast.common.logs import logger
from outlast.engine.beams import Beams
from outlast.engine.executors.base import StartExecutor
from outlast.engine.executors.local_worker import LocalWorker
from outlast.engine.request import Request
from outlast.engine.runtime import Runtime
from outlast.engine.search import Pooled, Samples, Search
from outlast.engine.stats import EngineStats, Observer, StatsCollector
from outlast.engine.stream import Stream
from outlast.frontend.outputs.types import RequestMetrics
from outlast.frontend.pooling.outputs import PoolingRequestOutput
from outlast.frontend.processor import Processor
from outlast.frontend.request import NO_SEED, PreparedRequest, Prompt
from outlast.frontend.sampling_params import SamplingParams
from outlast.frontend.settings import Settings
from outlast.frontend.tokenization.draft_vocabulary import check_draft_vocabulary
from outlast.frontend.tokenization.tokenizer import Tokenizer

_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown_all() -> None:
    for runtime in _runtimes:
        runtime.disown()


os.register_at_fork(after_in_child=_disown_all)


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int
    vocab_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


class Engine:
    """Runs requests. The constructor blocks until the model is ready, and garbage collection shuts it down."""

    def __init__(
        self,
        settings: Settings,
        start_executor: StartExecutor = LocalWorker,
        *,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """`meanwhile` is the caller's own work for the time in which the worker loads."""
        self.settings, max_model_len = settings, settings.worker.max_model_len
        self.model_config = ModelConfig(settings.repository.name, max_model_len, settings.vocab_size)
        self._runtime = runtime = Runtime(settings, StatsCollector(logs=settings.logs_stats), start_executor)
        self.executor = executor = runtime.executor
        _runtimes.add(runtime)
        self.shutdown = weakref.finalize(self, runtime.shutdown)
        try:
            with collector_paused():  # while the worker loads
                self.processor = Processor(settings, lambda: executor.cache_tokens)
                if settings.draft_tokenizer:
                    check_draft_vocabulary(self.processor.tokenizer, *settings.draft_tokenizer)
                meanwhile()
            runtime.begin(self.processor)
        except BaseException:
            self.shutdown()
            raise
        self.tokenizer, self._seeds = self.processor.tokenizer, random.Random(settings.seed)
        self._new_search = functools.partial(_new_search, self.tokenizer)
        if (cache_tokens := executor.cache_tokens) < max_model_len:
            logger.warning("The KV cache limits a request to %d tokens, which is under max_model_len.", cache_tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def error(self) -> Exception | None:
        """Why requests cannot be served just now. A restart in progress is no error."""
        return copy.copy(self._runtime.error)

    @property
    def is_shut_down(self) -> bool:
        return self._runtime.closed is not None

    def stats(self) -> EngineStats:
        return copy.deepcopy(self._runtime.collector.stats)

    def set_observer(self, observer: Observer) -> None:
        self._runtime.collector.observer = observer

    def submit(
        self,
        request: PreparedRequest,
        *,
        arrival_time: float | None = None,
        new_search: Callable[[PreparedRequest], Search] | None = None,
    ) -> Stream:
        """Queues a prepared request without blocking, however long the queue is."""
        if request.sequence.seed == NO_SEED:
            request = replace(request, sequence=replace(request.sequence, seed=self._seeds.getrandbits(64)))
        metrics = RequestMetrics(arrival_time or time.time())
        return self._enter(Request(request, None, new_search or self._new_search, metrics))

    def submit_unprepared(self, prompt: Prompt, params: SamplingParams) -> Stream:
        """Queues a prompt to be prepared shortly before the worker has room. Its stream raises any input error."""
        self.processor.register_arrival(prompt)
        if params.seed is None and prompt.seed is None:
            prompt.seed = self._seeds.getrandbits(64)
        return self._enter(Request(prompt, params, self._new_search, RequestMetrics(time.time())))

    async def pool(self, requests: Sequence[PreparedRequest]) -> list[PoolingRequestOutput]:
        """Runs pooling requests, and returns their results in order. An error or a cancellation aborts the rest."""
        streams, outputs = list[Stream](), []
        try:
            streams += map(self.submit, requests)
            for stream in streams:
                if not stream.poll():
                    await stream.next()
                outputs.append(stream.pooled())
            return outputs
        finally:
            for stream in streams:
                stream.close()

    def abort(self, request_id: str) -> None:
        self._runtime.post(functools.partial(self._runtime.journal.abort_named, request_id))

    def _enter(self, request: Request) -> Stream:
        runtime = self._runtime
        if request.input.lora_request and runtime.collector.observer:
            runtime.collector.observer.on_lora_request(request)
        stream = Stream(request, runtime.abort)
        runtime.post(functools.partial(runtime.journal.submit, request))
        if runtime.closed:  # checked after posting, or a request could arrive after the loop's last iteration
            raise EngineDeadError(str(runtime.closed))
        return stream


def _new_search(tokenizer: Tokenizer, request: PreparedRequest) -> Search:
    if request.sequence.pooling:
        return Pooled(request, tokenizer)
    return (Beams if request.output.is_beam_search else Samples)(request, tokenizer)
