"""Graceful shutdown: lets open requests finish before the server exits."""

import signal
import time
from types import FrameType

import uvicorn

from outlast.common.logs import logger
from outlast.server.state import ServerState


class DrainingServer(uvicorn.Server):
    """A server that keeps listening after a signal, so that probes get answers and late requests are told to retry."""

    def __init__(self, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config)
        self.was_interrupted = False
        self._state = state
        self._deadline: float | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the grace period. A second Ctrl-C ends it; a second SIGTERM does not, since two often come at once."""
        self.was_interrupted |= sig == signal.SIGINT
        if self._deadline is None:
            self._deadline = time.monotonic() + self._state.options.shutdown_timeout
        elif sig == signal.SIGINT:
            self._deadline = 0

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        if self._deadline is None:
            return False
        state, open_requests = self._state, len(self.server_state.tasks)
        if not state.is_draining:
            state.is_draining = True
            grace_s = state.options.shutdown_timeout
            logger.info("Shutting down. %d open requests have %g s to finish.", open_requests, grace_s)
            await state.store.hand_over()
        if open_requests and time.monotonic() < self._deadline:
            return False
        await state.shut_down()
        return True
