"""The rows in flight: enough to keep the engine busy, within a bound on their size."""

import asyncio
import contextlib
import queue
import threading
from concurrent.futures import Future

from outlast.jobs.answer import Answer, RowHandler, answer_or_failure
from outlast.jobs.readers.row import Row

_MAX_BYTES = 128 << 20


class Window:
    """Answers rows on a background event loop, so the caller may run its own loop and still gets Ctrl-C in `take`."""

    def __init__(self, handler: RowHandler, max_rows: int) -> None:
        self._handler, self._max_rows = handler, max_rows
        self._open: dict[Future[Answer], tuple[int, int]] = {}  # each row's index and size
        self._bytes = 0
        self._finished: queue.SimpleQueue[Future[Answer]] = queue.SimpleQueue()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="outlast-batch", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._max_rows or self._bytes > _MAX_BYTES

    def add(self, index: int, row: Row, seed: int) -> None:
        future = asyncio.run_coroutine_threadsafe(answer_or_failure(self._handler, row, seed), self._loop)
        self._open[future] = index, row.size
        self._bytes += row.size
        future.add_done_callback(self._finished.put)

    def take(self, timeout_s: float) -> tuple[int, Answer] | None:
        with contextlib.suppress(queue.Empty):
            future = self._finished.get(timeout=timeout_s)
            index, size = self._open.pop(future)
            self._bytes -= size
            return index, future.result()
        return None

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout=10)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # cancels the remaining tasks on exit
            runner.run(self._closing.wait())
