"""The routes under /v1/batches."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from outlast.common import checks
from outlast.jobs.routes import URLS
from outlast.stored.batches import files, records, rows
from outlast.stored.batches.records import Batch
from outlast.stored.batches.runner import Runner
from outlast.stored.database import Database
from outlast.stored.tables import new_id

_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class BatchBody(BaseModel):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: Annotated[_Metadata, Field(max_length=16)] | None = None
    output_expires_after: dict[str, Any] | None = None


class Batches:
    def __init__(self, db: Database, runner: Runner, owners: Sequence[str], max_line_bytes: int) -> None:
        self._db, self.runner, self._owners, self._max_line_bytes = db, runner, owners, max_line_bytes
        self._checking = asyncio.Lock()  # since the whole file is in memory meanwhile

    async def create(self, tenant: int, body: BatchBody) -> Batch:
        checks.one_of("endpoint", body.endpoint, URLS)
        keep_s = files.seconds_to_keep("output_expires_after", body.output_expires_after)
        owner, given = self._owners[tenant], body.model_dump(exclude={"output_expires_after"})
        async with self._checking:
            content = await self._db.run(records.input_of, body.input_file_id, owner)
            content = await asyncio.to_thread(rows.as_utf8, content)
            total, problems = await asyncio.to_thread(rows.check, content, body.endpoint, self._max_line_bytes)
            entry = f"batch_{new_id()}"
            if problems:
                return await self._db.run(records.add_refused, entry, owner, given, problems)
            stored = self._db.run(records.add, entry, owner, given, content, total, keep_s)
            self.runner.resume(entry, owner, tenant)  # now, since a client that leaves cancels the wait below
            return await stored

    async def retrieve(self, tenant: int, entry: str) -> Batch:
        return await self._db.run(records.described, entry, self._owners[tenant])

    async def listed(self, tenant: int, after: str | None, limit: int) -> dict[str, Any]:
        return await self._db.run(records.listed, self._owners[tenant], after, limit)

    async def cancel(self, tenant: int, entry: str) -> Batch:
        batch = await self._db.run(records.end, entry, self._owners[tenant], "cancelled")
        self.runner.tasks.cancel(entry)
        return batch
