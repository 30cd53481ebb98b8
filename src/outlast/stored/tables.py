"""The stored format: entries, which belong to an API key and expire, and their parts, which hold all users' text.

docs/state.md lists the parts of each kind. Every later release must read what is written here.
"""

import contextlib
import math
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import msgspec
import xxhash

from outlast.stored.errors import DamagedError, DiskError, FullError, MissingError

Kind: TypeAlias = Literal["response", "file", "batch"]

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"OUTS")
PAGE_BYTES = 1024
_ERASED_AT_ONCE = 1 << 20
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE entries (
    id TEXT PRIMARY KEY, kind TEXT NOT NULL, owner TEXT NOT NULL, is_open INTEGER NOT NULL, expires_at REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX by_owner ON entries (owner, kind, is_open, expires_at);
CREATE INDEX by_expiry ON entries (expires_at);
-- When SQLite moves rows between pages it may leave copies behind, even with secure_delete. A page's worth of padding
-- pushes all data into overflow pages, which belong to one row and are zeroed with it.
-- The digest is XXH3-64, seeded with that of 'ENTRY NAME NUMBER', so that no part can stand in for another.
CREATE TABLE parts (
    entry TEXT NOT NULL, name TEXT NOT NULL, number INTEGER NOT NULL,
    digest BLOB NOT NULL, padding BLOB NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (entry, name, number)
);
CREATE TABLE owners (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
-- Deleted responses, until their blocks have left the disk cache.
CREATE TABLE forgotten (entry TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TRIGGER charge AFTER INSERT ON parts BEGIN
    UPDATE owners SET bytes = bytes + length(new.data) + {PAGE_BYTES}
    WHERE owner = (SELECT owner FROM entries WHERE id = new.entry);
END;
CREATE TRIGGER refund AFTER DELETE ON parts BEGIN
    UPDATE owners SET bytes = bytes - length(old.data) - {PAGE_BYTES}
    WHERE owner = (SELECT owner FROM entries WHERE id = old.entry);
END;
"""


def new_id() -> str:
    """Returns hex digits that sort by time, and that nobody can guess."""
    return f"{time.time_ns():016x}{secrets.token_hex(16)}"


def _digest(entry: str, name: str, number: int, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(f"{entry} {name} {number}".encode()))


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_bytes: int
    retention_s: float
    keys: int = 1  # each may always use its equal part of `max_bytes`
    evicts: bool = False  # whether the oldest finished responses make room


class Tables:
    """Reads and writes inside a transaction that `Database` owns, which also sets `now` and `disk_room`.

    An open entry is still being written: a running response or batch, or a file that a batch is filling.
    """

    def __init__(self, db: sqlite3.Connection, limits: Limits, *, is_on_disk: bool = True) -> None:
        self._db, self.limits, self.now = db, limits, 0.0
        self.disk_room = math.inf  # the bytes that new entries may take of the disk
        self._padding = bytes(PAGE_BYTES if is_on_disk else 0)

    def add(self, kind: Kind, entry: str, owner: str, *, is_open: bool, keep_s: float | None = None) -> None:
        expires_at = self.now + (keep_s or self.limits.retention_s)
        self._db.execute("INSERT OR IGNORE INTO owners VALUES (?, 0)", [owner])
        self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", [entry, kind, owner, is_open, expires_at])

    def is_open(self, kind: Kind, entry: str, owner: str, parameter: str | None = None) -> bool:
        """Raises unless the owner has such an entry. Whatever acts for a caller begins with this."""
        query = "SELECT is_open FROM entries WHERE id = ? AND kind = ? AND owner = ? AND expires_at > ?"
        if not (found := self._db.execute(query, [entry, kind, owner, self.now]).fetchone()):
            raise MissingError(kind, entry, parameter)
        return bool(found[0])

    def check_open(self, kind: Kind, entry: str, owner: str) -> None:
        if not self.is_open(kind, entry, owner):
            raise MissingError(f"running {kind}", entry)

    def close(self, entry: str, keep_s: float | None = None) -> None:
        """Marks an entry as finished, and starts its retention afresh. One that has expired stays so."""
        expires_at = self.now + (keep_s or self.limits.retention_s)
        query = "UPDATE entries SET is_open = 0, expires_at = ? WHERE id = ? AND expires_at > ?"
        self._db.execute(query, [expires_at, entry, self.now])

    def expire(self, entry: str) -> None:
        """Hides an entry for good. If the server is killed before it is erased, the next one does that."""
        self._db.execute("UPDATE entries SET expires_at = 0 WHERE id = ?", [entry])

    def erase_some(self, entry: str) -> bool:
        """Deletes a piece of an expired entry, and returns whether that was the last.

        The zeros go through the log, so deleting it all at once would need as much free disk as the entry takes.
        """
        rows, size = list[list[int]](), 0
        for row, length in self._db.execute("SELECT rowid, length(data) FROM parts WHERE entry = ?", [entry]):
            if size >= _ERASED_AT_ONCE:
                break
            rows.append([row])
            size += length + PAGE_BYTES
        else:
            self.delete(entry)
            return True
        self._db.executemany("DELETE FROM parts WHERE rowid = ?", rows)
        return False

    def delete(self, entry: str) -> None:
        self._db.execute("INSERT INTO forgotten SELECT id FROM entries WHERE id = ? AND kind = 'response'", [entry])
        self._db.execute("DELETE FROM parts WHERE entry = ?", [entry])
        self._db.execute("DELETE FROM entries WHERE id = ?", [entry])

    def forgotten(self) -> list[str]:
        return [entry for [entry] in self._db.execute("SELECT entry FROM forgotten")]

    def unlist_forgotten(self, entries: list[str]) -> None:
        self._db.executemany("DELETE FROM forgotten WHERE entry = ?", [[entry] for entry in entries])

    def listed(self, kind: Kind, owner: str, after: str | None, *, descending: bool) -> Iterator[tuple[str, bool]]:
        """Yields ids in the order of their creation, each with whether its entry is open."""
        beyond, order, start = ("<", "DESC", "~") if descending else (">", "ASC", "")
        query = f"""SELECT id, is_open FROM entries WHERE owner = ? AND kind = ? AND expires_at > ? AND id {beyond} ?
            ORDER BY id {order}"""
        return iter(self._db.execute(query, [owner, kind, self.now, after or start]).fetchall())

    def unfinished(self, kind: Kind, owner: str) -> list[str]:
        query = "SELECT id FROM entries WHERE owner = ? AND kind = ? AND is_open = 1 ORDER BY id"
        return [entry for [entry] in self._db.execute(query, [owner, kind])]

    def expired(self, skipped: int) -> str | None:
        query = "SELECT id FROM entries WHERE expires_at <= ? ORDER BY expires_at LIMIT 1 OFFSET ?"
        return next((str(entry) for [entry] in self._db.execute(query, [self.now, skipped])), None)

    def put(self, entry: str, name: str, data: bytes, number: int = 0) -> None:
        """Adds a part. It is an error to add one twice."""
        query = "INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?)"
        self._db.execute(query, [entry, name, number, _digest(entry, name, number, data), self._padding, data])
        self.disk_room -= 2 * (len(data) + PAGE_BYTES)  # in the log, and then in the file

    def drop(self, entry: str, *names: str) -> None:
        self._db.executemany("DELETE FROM parts WHERE entry = ? AND name = ?", [(entry, name) for name in names])

    def parts(self, entry: str, name: str, first: int = 0) -> Iterator[tuple[int, bytes]]:
        query = "SELECT number, digest, data FROM parts WHERE entry = ? AND name = ? AND number >= ? ORDER BY number"
        for number, digest, data in self._db.execute(query, [entry, name, first]):
            if _digest(entry, name, number, data) != digest:
                raise DamagedError(entry)
            yield number, data

    def numbers(self, entry: str, name: str) -> set[int]:
        query = "SELECT number FROM parts WHERE entry = ? AND name = ?"
        return {number for [number] in self._db.execute(query, [entry, name])}

    def get(self, entry: str, name: str) -> bytes:
        for _, data in self.parts(entry, name):
            return data
        raise DamagedError(entry)

    def load(self, entry: str, name: str) -> Any:
        return msgspec.json.decode(self.get(entry, name))

    def load_intact(self, entries: Iterable[str], name: str) -> Iterator[Any]:
        """Skips the damaged entries, so that they do not hide the others from a list."""
        for entry in entries:
            with contextlib.suppress(DamagedError):
                yield self.load(entry, name)

    def save(self, entry: str, name: str, value: object) -> None:
        """Sets a part that is JSON."""
        self.drop(entry, name)
        self.put(entry, name, msgspec.json.encode(value))

    def keep_within_limit(self, owner: str) -> None:
        """Call it after adding parts. If they do not fit it raises, which undoes the whole operation."""
        if self.disk_room < 0:
            raise DiskError("its disk is nearly full. Delete some files or responses")
        limits = self.limits
        part = limits.max_bytes / limits.keys
        while True:
            held = dict(self._db.execute("SELECT owner, bytes FROM owners ORDER BY bytes DESC").fetchall())
            if sum(held.values()) <= limits.max_bytes or held[owner] <= part:
                return
            over = [each for each, size in held.items() if size > part and limits.evicts]
            if not (victim := next(filter(None, map(self._oldest_response, over)), None)):
                raise FullError(limits.max_bytes)
            self.delete(victim)

    def _oldest_response(self, owner: str) -> str | None:
        query = "SELECT id FROM entries WHERE owner = ? AND kind = 'response' AND is_open = 0 ORDER BY expires_at"
        return next((str(entry) for [entry] in self._db.execute(f"{query} LIMIT 1", [owner])), None)
