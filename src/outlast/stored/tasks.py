"""The tasks that work on open entries, and how they wait out a passing failure."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from outlast.common.logs import logger
from outlast.stored.errors import DiskError, MissingError, may_pass

Result = TypeVar("Result")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 15.0


class Tasks:
    """Stopping one loses nothing, since all that it has shown to a caller is stored."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}
        self.is_stopped = False

    def start(self, entry: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._running[entry] = task = asyncio.create_task(work, name=entry)
        task.add_done_callback(self._on_done)
        if self.is_stopped:
            task.cancel()
        return task

    def cancel(self, entry: str) -> None:
        if task := self._running.get(entry):
            task.cancel()

    async def stop(self) -> None:
        self.is_stopped = True
        for task in (tasks := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        del self._running[task.get_name()]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, MissingError):  # which means that it was cancelled, deleted or has expired
            logger.error("%s cannot go on: %s", task.get_name(), error, exc_info=error)


async def patiently(attempt: Callable[[], Awaitable[Result]], patience_s: float = math.inf) -> Result:
    """Tries again while the disk fails, and for `patience_s` from the first time that the model cannot serve."""
    pause_s, give_up_at = _FIRST_PAUSE_S, math.inf
    while True:
        began_at = time.monotonic()
        try:
            return await attempt()
        except Exception as error:
            if time.monotonic() - began_at > _LONGEST_PAUSE_S:  # it had got somewhere, so this is a new outage
                pause_s, give_up_at = _FIRST_PAUSE_S, math.inf
            give_up_at = math.inf if isinstance(error, DiskError) else min(give_up_at, time.monotonic() + patience_s)
            if not may_pass(error) or time.monotonic() >= give_up_at:
                raise
            if pause_s == _FIRST_PAUSE_S:
                logger.warning("Background work waits, and will try again. %s", error)
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
