"""Runs operations on the tables, on one thread of its own and with group commit."""

import asyncio
import contextlib
import shutil
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from outlast.common.disk_cache import drop_blocks
from outlast.common.errors import InvalidInputError
from outlast.common.state_folder import StateFolder
from outlast.stored.errors import DamagedError, DiskError
from outlast.stored.tables import APPLICATION_ID, FORMAT_VERSION, PAGE_BYTES, SCHEMA, Limits, Tables

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
_Pending: TypeAlias = tuple[Callable[[], Any], Future[Any]]

_SPARED_BYTES = 64 << 20  # of the disk, since deleting needs room too
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_HEADER = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
_LAYOUT = f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL;"
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA wal_autocheckpoint = 4096;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
"""


class Database:
    """With no folder it lives in memory. An operation is atomic, and its result is given only once it is durable."""

    def __init__(self, folder: StateFolder | None, limits: Limits) -> None:
        self.is_durable, self._folder = bool(folder), folder
        self._db = connect(folder.room("requests") / "requests.sqlite" if folder else None)
        self._tables = Tables(self._db, limits, is_on_disk=self.is_durable)
        self._pending: deque[_Pending] = deque()
        self._thread = ThreadPoolExecutor(1, "outlast-store")

    def run(
        self,
        operation: Callable[Concatenate[Tables, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        """Operations run in order, even if nobody waits. One may be tried twice, so it must change only the tables."""
        future = Future[Result]()
        future.set_running_or_notify_cancel()
        self._pending.append((lambda: operation(self._tables, *args, **kwargs), future))
        self._thread.submit(self._run_pending)
        return asyncio.wrap_future(future)

    async def erase(self, entry: str) -> None:
        """Deletes an expired entry. Other operations get their commits in between its pieces."""
        while not await self.run(Tables.erase_some, entry):
            pass

    async def scrub(self) -> None:
        """Removes what is left of deleted entries: their text in the write-ahead log, and their cached blocks."""
        try:
            await asyncio.wrap_future(self._thread.submit(self._db.executescript, "PRAGMA wal_checkpoint(TRUNCATE)"))
        except sqlite3.Error as error:
            raise _explained(error) from None
        if forgotten := await self.run(Tables.forgotten):
            await asyncio.to_thread(self._drop_blocks, forgotten)
            await self.run(Tables.unlist_forgotten, forgotten)

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    def _drop_blocks(self, entries: list[str]) -> None:
        if self._folder:
            try:
                for entry in entries:
                    drop_blocks(self._folder, entry)
            except OSError as error:
                raise DiskError(error) from None

    def _run_pending(self) -> None:
        if group := [self._pending.popleft() for _ in range(len(self._pending))]:
            self._commit(group)

    def _commit(self, group: list[_Pending]) -> None:
        self._tables.now = time.time()
        if self._folder:
            with contextlib.suppress(OSError):  # which SQLite reports, if it matters
                self._tables.disk_room = shutil.disk_usage(self._folder.path).free - _SPARED_BYTES
        try:
            with self._db:
                self._db.execute("BEGIN")
                outcomes = [self._attempt(operation) for operation, _ in group]
        except Exception as error:
            if len(group) > 1:  # a write that does not fit must not fail the reads beside it
                for each in group:
                    self._commit([each])
                return
            outcomes = [(None, _explained(error) if isinstance(error, sqlite3.Error) else error)]
        for (_, future), (result, failure) in zip(group, outcomes, strict=True):
            future.set_exception(failure) if failure else future.set_result(result)

    def _attempt(self, operation: Callable[[], Any]) -> tuple[Any, Exception | None]:
        self._db.execute("SAVEPOINT operation")
        outcome: tuple[Any, Exception | None]
        disk_room = self._tables.disk_room
        try:
            outcome = operation(), None
        except sqlite3.Error:
            raise
        except Exception as error:
            self._db.execute("ROLLBACK TO operation")
            outcome, self._tables.disk_room = (None, error), disk_room
        self._db.execute("RELEASE operation")
        return outcome


def connect(path: Path | None) -> sqlite3.Connection:
    """Opens the database, or creates it. A file that it cannot read is refused and left as it is."""
    db = None
    try:
        if path:
            path.touch(0o600)  # the write-ahead log gets the same mode
        db = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False, timeout=0)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # so the log needs no shared memory, which network drives lack
        mark, version, tables = db.execute(_HEADER).fetchone()
        if tables and mark != APPLICATION_ID:
            problem = "is not Outlast's"
        elif version > FORMAT_VERSION:
            problem = f"has format {version}, from a later Outlast than this one, which reads {FORMAT_VERSION}"
        else:
            db.executescript(_SETTINGS if tables else f"{_LAYOUT} {_SETTINGS} BEGIN; {SCHEMA} COMMIT")
            return db
    except (OSError, sqlite3.Error) as error:
        problem = "is damaged. Move it away to start without it" if _is_damage(error) else f"cannot be used: {error}"
    if db:
        db.close()
    raise InvalidInputError(f"{path} {problem}.", "state_dir")


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


def _explained(error: sqlite3.Error) -> Exception:
    if _is_damage(error):
        return DamagedError("The database")
    return DiskError(error) if isinstance(error, sqlite3.OperationalError) else error
