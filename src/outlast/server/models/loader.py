"""Connects `Residency` to the event loop, the clock and the models' workers."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from outlast.common.errors import EngineDeadError
from outlast.common.logs import logger
from outlast.protocols.errors import StatusError
from outlast.server.models.on_demand import OnDemandWorker
from outlast.server.models.residency import Hold, Residency, Resident, State

_RETRY_AFTER_S = 10.0  # each try may unload other models


@dataclass(eq=False, kw_only=True)
class Slot(Resident):
    name: str
    worker: OnDemandWorker
    loads: int = 0
    failure: str = ""  # why the last load failed
    retry_at: float = 0.0

    @property
    def is_resting(self) -> bool:
        """Whether its last load failed too recently for another try."""
        return time.monotonic() < self.retry_at

    @property
    def error(self) -> Exception | None:
        return EngineDeadError(f"The model `{self.name}` cannot be loaded. {self.failure}") if self.failure else None


class Loader:
    """Loads and unloads models as requests need them. Only `preload` may be called outside the event loop."""

    def __init__(self, slots: list[Slot], budgets: Mapping[str, int], max_wait_s: float) -> None:
        self.slots = {slot.name: slot for slot in slots}
        self._residency, self._max_wait_s = Residency(list(slots), budgets), max_wait_s
        self._waiters: dict[Hold, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def preload(self) -> None:
        """Loads the models that fit together, in their order, and blocks until that is done."""
        for slot in self.slots.values():
            if self._residency.try_load(slot):
                self._on_load_ended(slot, slot.worker.load().exception())

    async def hold(self, name: str, cleanup: contextlib.ExitStack) -> None:
        """Waits until the model is loaded. It stays so until `cleanup` is closed."""
        slot = self.slots[name]
        if slot.is_resting and (error := slot.error):
            raise error
        hold = self._residency.request(slot, time.monotonic() + self._max_wait_s)
        self._waiters[hold] = granted = asyncio.get_running_loop().create_future()
        cleanup.callback(self._release, hold)
        self._act()
        await granted

    def keep_for(self, name: str, seconds: float) -> None:
        """Sets how long the model stays once it is idle. That holds until it is unloaded."""
        if (slot := self.slots[name]).state in (State.LOADING, State.LOADED):
            slot.keep_s = seconds
            self._act()

    def waiting_for(self, name: str) -> int:
        return sum(hold.model is self.slots[name] for hold in self._residency.waiting)

    def fail_waiting(self, error: Exception) -> None:
        for hold in list(self._residency.waiting):
            self._residency.release(hold, time.monotonic())
            self._answer(hold, error)

    def _release(self, hold: Hold) -> None:
        self._waiters.pop(hold, None)
        self._residency.release(hold, time.monotonic())
        self._act()

    def _answer(self, hold: Hold, error: Exception | None = None) -> None:
        if not (waiter := self._waiters.pop(hold)).cancelled():
            waiter.set_exception(error) if error else waiter.set_result(None)

    def _act(self) -> None:
        decisions = self._residency.decide(now := time.monotonic())
        for hold in decisions.granted:
            self._answer(hold)
        for hold in decisions.expired:
            message = f"Other models' requests kept the memory in use for {self._max_wait_s:g} s. Try again."
            self._answer(hold, StatusError(503, message))
        for slot in self.slots.values():
            if slot in decisions.to_load:
                asyncio.wrap_future(slot.worker.load()).add_done_callback(functools.partial(self._on_loaded, slot))
            elif slot in decisions.to_unload:
                asyncio.wrap_future(slot.worker.unload()).add_done_callback(functools.partial(self._on_unloaded, slot))
        if self._timer:
            self._timer.cancel()
        if decisions.next_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(decisions.next_at - now, self._act)

    def _on_loaded(self, slot: Slot, done: asyncio.Future[None]) -> None:
        self._on_load_ended(slot, done.exception())
        self._act()

    def _on_unloaded(self, slot: Slot, done: asyncio.Future[None]) -> None:
        self._residency.on_unloaded(slot)
        self._act()

    def _on_load_ended(self, slot: Slot, error: BaseException | None) -> None:
        now = time.monotonic()
        if error:
            slot.failure, slot.retry_at = str(error), now + _RETRY_AFTER_S
            logger.error("%s", slot.error)
        else:
            slot.failure, slot.loads = "", slot.loads + 1
        for hold in self._residency.on_load_failed(slot) if error else self._residency.on_loaded(slot, now):
            self._answer(hold, slot.error)
