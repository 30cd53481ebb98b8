"""A job's resume state: a SQLite file beside its output. Holding it open locks out any other job."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from outlast.common.errors import InvalidInputError
from outlast.jobs.answer import Answer

FORMAT_VERSION = 2  # 1 has the same tables: see upgrade.py
_APPLICATION_ID = int.from_bytes(b"OUTL")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE job (identity TEXT NOT NULL);
-- Rows that are in the output. The digest is XXH3-64 of the line with its newline.
CREATE TABLE written (row INTEGER PRIMARY KEY, error TEXT, digest BLOB NOT NULL);
-- Rows that are finished, and may not be in the output yet.
CREATE TABLE held (row INTEGER PRIMARY KEY, error TEXT, digest BLOB NOT NULL, line BLOB NOT NULL);
"""
_LATEST = "SELECT row, error FROM held UNION ALL SELECT row, error FROM written WHERE row NOT IN (SELECT row FROM held)"


class State:
    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self._path = path
        if problem := self._open():
            self._db.close()
            if not overwrite:
                raise InvalidInputError(f"{path} {problem}. --overwrite discards it and the output.", "output")
            path.unlink()
            self._open()

    def _open(self) -> str | None:
        self._db = db = sqlite3.connect(self._path, timeout=0.5)
        try:
            db.execute("PRAGMA fullfsync = ON")  # or a Mac leaves a commit in the drive's cache
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL; BEGIN EXCLUSIVE; COMMIT")
            if not self._value("SELECT count(*) FROM sqlite_master"):
                db.executescript(f"BEGIN; {_SCHEMA} COMMIT")
            if self._value("PRAGMA application_id") != _APPLICATION_ID:
                return "is not a job's resume state"
            if (version := self._value("PRAGMA user_version")) > FORMAT_VERSION:
                return f"has format {version}, from a later Outlast than this one, which reads {FORMAT_VERSION}"
            return None if self._value("PRAGMA quick_check") == "ok" else "is damaged"
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                return "is damaged, or is not a job's resume state"
            db.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InvalidInputError(f"Another job is writing {self._path.with_suffix('')}.", "output") from None
            raise

    def close(self) -> None:
        """Closes the database, and deletes it if the job never began."""
        try:
            if self.identity is None:
                self._path.unlink(missing_ok=True)
        finally:
            self._db.close()

    @property
    def is_format_1(self) -> bool:
        return bool(self._value("PRAGMA user_version") == 1)

    @property
    def identity(self) -> dict[str, Any] | None:
        identity: dict[str, Any] | None = json.loads(self._value("SELECT identity FROM job") or "null")
        return identity

    def begin(self, identity: dict[str, Any], *, afresh: bool) -> None:
        with self._db as db:
            for table in ("job", "written", "held") if afresh else ("job",):
                db.execute(f"DELETE FROM {table}")
            db.execute("INSERT INTO job VALUES (?)", [json.dumps(identity)])
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def copy_to(self, path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    def hold_again(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """Copies written rows back to `held`, before they are truncated from the output."""
        with self._db as db:
            query = "INSERT OR IGNORE INTO held SELECT row, error, digest, ? FROM written WHERE row = ?"
            db.executemany(query, ((line, row) for row, line in lines))

    def drop_held(self, rows: Iterable[int]) -> None:
        with self._db as db:
            db.executemany("DELETE FROM held WHERE row = ?", ([row] for row in rows))

    def forget_written_from(self, first_row: int) -> None:
        with self._db as db:
            db.execute("DELETE FROM written WHERE row >= ?", [first_row])

    def digests_match(self, row: int, line: bytes) -> tuple[bool, bool]:
        """Returns whether `line` matches the row's digest in `written`, and whether it matches that in `held`."""
        query, arguments = "SELECT 1 FROM {} WHERE row = ? AND digest = ?", (row, xxhash.xxh3_64_digest(line))
        is_written, is_held = (bool(self._value(query.format(table), *arguments)) for table in ("written", "held"))
        return is_written, is_held

    def is_finished(self, row: int, *, errors_count: bool) -> bool:
        found = self._db.execute(f"SELECT error FROM ({_LATEST}) WHERE row = ?", [row]).fetchone()
        return found is not None and (errors_count or found[0] is None)

    def totals(self) -> tuple[int, int, str | None]:
        """Returns the number of finished rows, how many of them failed, and the first error."""
        finished, failed = self._db.execute(f"SELECT count(*), count(error) FROM ({_LATEST})").fetchone()
        return finished, failed, self._value(f"SELECT error FROM ({_LATEST}) WHERE error NOT NULL ORDER BY row LIMIT 1")

    def hold(self, answers: Iterable[tuple[int, Answer]]) -> None:
        values = (
            (
                row,
                each.error and each.error[:1000].encode(errors="replace").decode(),
                xxhash.xxh3_64_digest(each.line),
                each.line,
            )
            for row, each in answers
        )
        with self._db as db:
            db.executemany("INSERT OR REPLACE INTO held VALUES (?, ?, ?, ?)", values)

    def held_from(self, first_row: int) -> Iterator[tuple[int, bytes]]:
        return self._db.execute("SELECT row, line FROM held WHERE row >= ? ORDER BY row", [first_row])

    def mark_written(self, spans: Iterable[range]) -> None:
        with self._db as db:
            for span in spans:
                held, bounds = "FROM held WHERE row >= ? AND row < ?", [span.start, span.stop]
                db.execute(f"INSERT OR REPLACE INTO written SELECT row, error, digest {held}", bounds)
                db.execute(f"DELETE {held}", bounds)

    def _value(self, query: str, *arguments: object) -> Any:
        return (self._db.execute(query, arguments).fetchone() or [None])[0]
