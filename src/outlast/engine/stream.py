"""Reads a request's outputs, from any loop or thread.

Outputs are not queued. A reader keeps its position in the request's own lists, so everything that arrived since
its last read is merged into one output.
"""

import asyncio
import contextlib
import copy
import queue
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from outlast.common.errors import EngineGenerateError, OutlastError
from outlast.engine.request import Request
from outlast.engine.search import Pooled, Search
from outlast.frontend.outputs.choice import Mark
from outlast.frontend.outputs.types import CompletionOutput, RequestOutput
from outlast.frontend.pooling.outputs import PoolingOutput, PoolingRequestOutput
from outlast.frontend.request import Prompt
from outlast.frontend.sampling_params import RequestOutputKind

_START = Mark()


def wake_readers(requests: Iterable[Request]) -> None:
    """Wakes the requests' readers, with a single cross-thread call per event loop."""
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for request in requests:
        waiter, search = request.waiter, request.search
        is_final_only = search and search.request.output.kind is RequestOutputKind.FINAL_ONLY
        if waiter is None or (is_final_only and not request.done):
            continue
        if callable(waiter):
            waiter()
        elif not waiter.done():
            futures[waiter.get_loop()].append(waiter)
    for loop, waiting in futures.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Stream:
    __slots__ = ("_abort", "_marks", "ended", "request")

    def __init__(self, request: Request, abort: Callable[[Request], None]) -> None:
        self.request = request
        self.ended = False
        self._abort = abort
        self._marks: list[Mark] = []  # as of the last output

    def close(self) -> None:
        self.ended, self.request.waiter = True, None
        if not self.request.done:
            self._abort(self.request)

    async def next(self) -> RequestOutput:
        return (await next_outputs([self]))[self]

    def poll(self) -> RequestOutput | None:
        """Returns the next output, or None if there is nothing new. Raises the request's error."""
        request = self.request
        done, search = request.done, request.search
        if self.ended:
            return None
        if error := request.error:
            self.ended = True
            raise copy.copy(error) from error.__cause__  # a copy, since many readers may share one
        if search is None:
            return self._aborted_while_waiting() if done else None
        if isinstance(search, Pooled):
            self.ended = done
            return self._output(search, [], with_prompt_logprobs=False) if done else None
        params, has_prompt_logprobs = search.request.output, search.request.sequence.prompt_logprobs is not None
        is_scoring = has_prompt_logprobs and len(search.prompt_logprobs) < len(search.prompt_token_ids)
        if not done and (params.kind is RequestOutputKind.FINAL_ONLY or is_scoring):
            return None

        choices = search.choices
        marks, seen = [choice.mark for choice in choices], self._marks or [_START] * len(choices)
        if params.validation and not (done and request.is_validated):
            # An answer is not reported as finished before it is known to be valid.
            reason = "abort" if done else None
            marks = [mark._replace(finish_reason=reason, stop_reason=None) for mark in marks]
        finished = bool(marks) and all(mark.finish_reason for mark in marks)
        if marks == seen or (finished and not done):
            return None
        if self._marks and _is_early(marks, seen, params.stream_interval):
            return None
        grew = any(mark.pieces > old.pieces for mark, old in zip(marks, seen, strict=True))
        if finished and grew and params.kind is RequestOutputKind.CUMULATIVE:
            # Many programs ignore the finished output's text, so all text is sent in an output before it.
            marks = [
                old if old.finish_reason else mark._replace(finish_reason=None, stop_reason=None)
                for mark, old in zip(marks, seen, strict=True)
            ]
            finished = False

        delta = params.kind is RequestOutputKind.DELTA
        outputs = [
            choice.between(index, old if delta else _START, mark)
            for index, (choice, old, mark) in enumerate(zip(choices, seen, marks, strict=True))
            if not delta or mark != old
        ]
        with_prompt_logprobs = has_prompt_logprobs and not (delta and self._marks)
        self._marks, self.ended = marks, finished
        return self._output(search, outputs, with_prompt_logprobs=with_prompt_logprobs)

    def pooled(self) -> PoolingRequestOutput:
        """The result of a pooling request, once its stream has ended."""
        search = self.request.search
        if not (isinstance(search, Pooled) and search.vector):
            raise EngineGenerateError("The request was aborted.")
        request = search.request
        data = PoolingOutput(request.output.finishing.apply(search.vector))
        return PoolingRequestOutput(request.request_id, data, search.prompt_token_ids, search.cached_tokens or 0, True)

    def _output(self, search: Search, outputs: list[CompletionOutput], *, with_prompt_logprobs: bool) -> RequestOutput:
        prepared, unscored = search.request, search.request.output.prompt_logprob_start
        for output in outputs:
            output.lora_request = prepared.lora_request
        return RequestOutput(
            prepared.request_id,
            prepared.text,
            list(search.prompt_token_ids),
            [None if at <= unscored else each for at, each in enumerate(search.prompt_logprobs)]
            if with_prompt_logprobs
            else None,
            outputs,
            self.ended,
            copy.copy(self.request.metrics),
            prepared.lora_request,
            num_cached_tokens=search.cached_tokens or 0,
        )

    def _aborted_while_waiting(self) -> RequestOutput:
        given, params, self.ended = self.request.input, self.request.params, True
        if isinstance(given, Prompt):
            n, token_ids = params.n if params else 1, list(given.token_ids or ())
        else:
            n, token_ids = given.output.n, array("i", given.token_ids).tolist()
        outputs = [CompletionOutput(index, "", [], None, None, "abort") for index in range(n)]
        return RequestOutput(given.request_id, given.text, token_ids, None, outputs, True, self.request.metrics)


def _is_early(marks: list[Mark], seen: list[Mark], interval: int | None) -> bool:
    """Whether `stream_interval` holds an output back: no choice has ended or grown by `interval` tokens."""
    return interval is not None and all(
        mark.finish_reason == old.finish_reason and mark.tokens - old.tokens < interval
        for mark, old in zip(marks, seen, strict=True)
    )


async def next_outputs(streams: Collection[Stream]) -> dict[Stream, RequestOutput]:
    """Waits until at least one of the streams has an output."""
    while True:
        waiter = asyncio.get_running_loop().create_future()
        outputs = {}
        for stream in streams:
            stream.request.waiter = waiter  # set before polling, so that no wake-up is lost
            if output := stream.poll():
                outputs[stream] = output
        if outputs:
            for stream in streams:
                stream.request.waiter = None
            return outputs
        await waiter


class StreamGroup:
    """Lets a thread wait for output on any of several streams."""

    def __init__(self) -> None:
        self.open: set[Stream] = set()
        self._woken: queue.SimpleQueue[Stream] = queue.SimpleQueue()
        self._queued: set[Stream] = set()

    def add(self, stream: Stream) -> None:
        self.open.add(stream)
        stream.request.waiter = lambda: self._wake(stream)
        self._wake(stream)

    def wait(self) -> Iterator[Stream]:
        """Blocks, then yields the streams that may have output to `poll`. Streams that are not consumed stay queued."""
        for _ in range(max(self._woken.qsize(), 1)):
            stream = self._woken.get()
            self._queued.discard(stream)
            yield stream

    def poll(self, stream: Stream) -> RequestOutput | None:
        try:
            return stream.poll()
        finally:
            if stream.ended:
                self.remove(stream)
            elif stream.request.done:  # its finished output is still to come
                self._wake(stream)

    def drain(self) -> Iterator[tuple[Stream, RequestOutput | None]]:
        """Yields every output. A failed stream yields None, and the first error is raised at the end."""
        failure: OutlastError | None = None
        while self.open:
            for stream in self.wait():
                try:
                    output = self.poll(stream)
                except OutlastError as error:
                    failure = failure or error
                    yield stream, None
                else:
                    if output:
                        yield stream, output
        if failure:
            raise failure

    def remove(self, stream: Stream) -> None:
        self.open.discard(stream)
        stream.close()

    def close(self) -> None:
        for stream in list(self.open):
            self.remove(stream)

    def _wake(self, stream: Stream) -> None:
        if stream not in self._queued:
            self._queued.add(stream)
            self._woken.put(stream)
