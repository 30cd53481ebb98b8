"""A server's stored responses, files and batches, from its start to its end."""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from outlast.common.errors import OutlastError
from outlast.common.logs import logger, warn_once
from outlast.protocols.service import Hold
from outlast.stored.batches.api import Batches
from outlast.stored.batches.files import Files
from outlast.stored.batches.runner import Runner, Window
from outlast.stored.database import Database
from outlast.stored.errors import DamagedError
from outlast.stored.responses.api import Responses
from outlast.stored.responses.background import Background
from outlast.stored.tables import Tables

_SWEEP_S = 60


def owner_of(key: str) -> str:
    """Names an API key by a digest, since its position among the keys may change between starts."""
    return hashlib.sha256(b"outlast owner " + key.encode()).hexdigest()[:32]


class Store:
    def __init__(
        self,
        db: Database,
        hold: Hold,
        open_requests: Counter[int],
        max_rows: int,
        keys: Sequence[str],
        max_body_bytes: int,
    ) -> None:
        """`open_requests` is the server's count, by tenant. `max_rows` may run at a time, of all batches."""
        window = Window(max_rows, is_busy=lambda: open_requests.total() > 0)
        self._db, owners = db, ["", *map(owner_of, keys)]
        self._tenants = {owner: tenant for tenant, owner in enumerate(owners) if owner or not keys}
        self.responses = Responses(db, hold, Background(db, hold, open_requests), owners, max_body_bytes)
        self.files = Files(db, owners)
        self.batches = Batches(db, Runner(db, hold, window, max_body_bytes), owners, max_body_bytes)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Goes on with what the last server left. The work of a key that this server lacks waits for that key."""
        for owner, tenant in self._tenants.items():
            for entry in (responses := await self._db.run(Tables.unfinished, "response", owner)):
                self.responses.background.resume(entry, owner, tenant)
            for entry in (batches := await self._db.run(Tables.unfinished, "batch", owner)):
                self.batches.runner.resume(entry, owner, tenant)
            if responses or batches:
                logger.info("Going on with %d responses and %d batches.", len(responses), len(batches))
        sweeper = asyncio.create_task(self._sweep())
        try:
            yield
        finally:
            sweeper.cancel()
            await self.stop()

    async def hand_over(self) -> None:
        """Stops the work that the next server will go on with. Without a state folder there is none."""
        if self._db.is_durable:
            await self.stop()

    async def stop(self) -> None:
        await asyncio.gather(self.responses.background.tasks.stop(), self.batches.runner.tasks.stop())

    async def _sweep(self) -> None:
        while True:
            try:
                await self._erase_expired()
                await self._db.scrub()  # also after a server that was killed between a deletion and its own scrub
            except OutlastError as error:
                warn_once(f"Expired entries cannot be deleted. {error}")
            await asyncio.sleep(_SWEEP_S)

    async def _erase_expired(self) -> None:
        damaged = 0
        while entry := await self._db.run(Tables.expired, damaged):
            try:
                await self._db.erase(entry)
            except DamagedError as error:
                warn_once(f"Some expired entries cannot be deleted. {error}")
                damaged += 1
