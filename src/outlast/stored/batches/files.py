"""The routes under /v1/files, and their operations. A file's content is its parts, in the order of their numbers."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from outlast.common import checks
from outlast.stored.database import Database
from outlast.stored.errors import MissingError
from outlast.stored.pages import page_of
from outlast.stored.tables import Tables, new_id

_PART_BYTES = 1 << 20


class Files:
    def __init__(self, db: Database, owners: Sequence[str]) -> None:
        self._db, self._owners = db, owners

    async def create(self, tenant: int, name: str, content: bytes, fields: dict[str, str]) -> dict[str, Any]:
        """`fields` are the upload's other form fields."""
        checks.one_of("purpose", fields.get("purpose"), ("batch",))
        expiry = {key: fields[field] for key in ("anchor", "seconds") if (field := f"expires_after[{key}]") in fields}
        keep_s = seconds_to_keep("expires_after", expiry or None)
        return await self._db.run(_upload, self._owners[tenant], checks.text("filename", name, 1024), content, keep_s)

    async def retrieve(self, tenant: int, entry: str) -> dict[str, Any]:
        return await self._db.run(described, entry, self._owners[tenant])

    async def content(self, tenant: int, entry: str) -> AsyncIterator[bytes]:
        first = 0
        while parts := await self._db.run(_read, entry, self._owners[tenant], first):
            yield b"".join(parts.values())
            first = max(parts) + 1

    async def listed(
        self, tenant: int, purpose: str | None, after: str | None, limit: int, *, descending: bool
    ) -> dict[str, Any]:
        def read(tables: Tables) -> dict[str, Any]:
            entries = tables.listed("file", self._owners[tenant], after, descending=descending)
            files = tables.load_intact((entry for entry, is_open in entries if not is_open), "file")
            return page_of((file for file in files if purpose in (None, file["purpose"])), limit)

        return await self._db.run(read)

    async def delete(self, tenant: int, entry: str) -> dict[str, Any]:
        await self._db.run(_expire, entry, self._owners[tenant])
        await self._db.erase(entry)
        await self._db.scrub()
        return {"id": entry, "object": "file", "deleted": True}


def seconds_to_keep(name: str, expiry: dict[str, Any] | None) -> int | None:
    if expiry is None:
        return None
    checks.one_of(f"{name}.anchor", expiry.get("anchor"), ("created_at",))
    seconds = expiry.get("seconds")
    is_digits = isinstance(seconds, str) and seconds.isdecimal() and len(seconds) < 20  # as a form has it
    return checks.integer(f"{name}.seconds", int(str(seconds)) if is_digits else seconds, 1)


def publish(tables: Tables, entry: str, name: str, purpose: str, size: int, keep_s: float | None) -> None:
    """Makes an open file visible. A client may shorten the server's retention, and not lengthen it."""
    keep_s = min(keep_s or tables.limits.retention_s, tables.limits.retention_s)
    times = {"created_at": int(tables.now), "expires_at": int(tables.now + keep_s)}
    fields = {"filename": name, "purpose": purpose, "bytes": size, "status": "processed", "status_details": None}
    tables.save(entry, "file", {"id": entry, "object": "file", **times, **fields})
    tables.close(entry, keep_s)


def described(tables: Tables, entry: str, owner: str, parameter: str | None = None) -> dict[str, Any]:
    _check_published(tables, entry, owner, parameter)
    return dict(tables.load(entry, "file"))


def _check_published(tables: Tables, entry: str, owner: str, parameter: str | None = None) -> None:
    if tables.is_open("file", entry, owner, parameter):
        raise MissingError("file", entry, parameter)


def _upload(tables: Tables, owner: str, name: str, content: bytes, keep_s: float | None) -> dict[str, Any]:
    tables.add("file", entry := f"file-{new_id()}", owner, is_open=True)
    for number, start in enumerate(range(0, len(content), _PART_BYTES)):
        tables.put(entry, "content", content[start : start + _PART_BYTES], number)
    publish(tables, entry, name, "batch", len(content), keep_s)
    tables.keep_within_limit(owner)
    return described(tables, entry, owner)


def _read(tables: Tables, entry: str, owner: str, first: int) -> dict[int, bytes]:
    described(tables, entry, owner)
    parts, size = {}, 0
    for number, data in tables.parts(entry, "content", first):
        parts[number] = data
        if (size := size + len(data)) >= _PART_BYTES:
            break
    return parts


def _expire(tables: Tables, entry: str, owner: str) -> None:
    _check_published(tables, entry, owner)
    tables.expire(entry)
