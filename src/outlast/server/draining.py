"""Ends the server without cutting its streams."""

import asyncio
import signal
import time
from types import FrameType

import uvicorn

from outlast.common.logs import logger
from outlast.server.state import ServerState


class DrainingServer(uvicorn.Server):
    """After a signal it goes on listening, so that probes get answers and a late request is told to retry."""

    def __init__(self, config: uvicorn.Config, service: ServerState) -> None:
        super().__init__(config)
        self.was_interrupted = False
        self._service = service
        self._deadline: float | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the wait. A second SIGTERM does not: a group's and a parent's often come together."""
        self.was_interrupted |= sig == signal.SIGINT
        if self._deadline is None:
            self._deadline = time.monotonic() + self._service.options.shutdown_timeout
        elif sig == signal.SIGINT:
            self._deadline = 0

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        if self._deadline is None:
            return False
        service, open_requests = self._service, len(self.server_state.tasks)
        if not service.is_draining:
            service.is_draining = True
            grace_s = service.options.shutdown_timeout
            logger.info("Shutting down. %d open requests have %g s to finish.", open_requests, grace_s)
        if open_requests and time.monotonic() < self._deadline:
            return False
        await asyncio.to_thread(service.engine.shutdown)  # so that what is still open ends with an error of its own
        return True
