"""The database file: what is refused, what is really deleted, and what a torn write or a damaged block does."""

import asyncio
import contextlib
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.common.errors import InvalidInputError
from outlast.common.state_folder import open_state_folder
from outlast.stored.batches.files import Files
from outlast.stored.database import Database, connect
from outlast.stored.errors import DamagedError, DiskError, FullError
from outlast.stored.tables import Limits, Tables
from tests.support.stored import bytes_in

LIMITS = Limits(max_bytes=1 << 30, retention_s=1000)


def add(tables, entry, data, owner=""):
    tables.add("response", entry, owner, is_open=False)
    tables.put(entry, "input", data)
    tables.keep_within_limit(owner)


def run(folder, work, limits=LIMITS):
    with contextlib.closing(Database(folder and open_state_folder(folder), limits)) as db:
        return asyncio.run(work(db))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PRAGMA user_version = 2", "has format 2, from a later Outlast"),
        ("PRAGMA application_id = 1", "not Outlast's"),
        (None, "is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(tmp_path, change, cause):
    with contextlib.closing(connect(path := tmp_path / "db")) as db:
        db.execute(change or "SELECT 1")
    path.write_bytes(before := path.read_bytes() if change else b"torn" * 999)
    with pytest.raises(InvalidInputError, match=cause):
        connect(path)
    assert path.read_bytes() == before


def test_no_copy_of_a_deleted_row_is_left_in_any_page(folder):
    rng = random.Random(0)
    deleted = rng.sample(range(3000), 2000)

    async def work(db):
        await asyncio.gather(*(db.run(add, str(at), b"<%d>" % at * rng.randint(2, 80)) for at in range(3000)))
        await asyncio.gather(*(db.run(Tables.delete, str(at)) for at in deleted))
        await db.scrub()
        return bytes_in(folder)

    assert set(map(int, re.findall(rb"<(\d+)>", run(folder, work)))) == set(range(3000)) - set(deleted)


def test_a_torn_write_loses_only_the_commits_from_it_on(folder, tmp_path):
    async def work(db):
        for at in range(20):
            await db.run(add, str(at), b"%d," % at * 500)
        shutil.copytree(folder / "requests", tmp_path / "killed")

    run(folder, work)
    log, counts = (tmp_path / "killed/requests.sqlite-wal").read_bytes(), []
    for cut in range(len(log) // 4, len(log), len(log) // 11):
        shutil.copytree(tmp_path / "killed", copy := tmp_path / str(cut))
        (copy / "requests.sqlite-wal").write_bytes(log[:cut] + b"torn" + log[cut + 4 :])
        with contextlib.closing(connect(copy / "requests.sqlite")) as db:
            tables = Tables(db, LIMITS)
            counts.append(len(list(tables.listed("response", "", None, descending=False))))
            assert [tables.get(str(at), "input") for at in range(counts[-1])] == [
                b"%d," % at * 500 for at in range(counts[-1])
            ]
    assert counts == sorted(set(counts))


def test_a_damaged_block_fails_its_entry_alone(folder):
    async def write(db):
        await asyncio.gather(db.run(add, "a", b"[1234]"), db.run(add, "b", b"[5678]"))

    async def read(db):
        return await asyncio.gather(*(db.run(Tables.load, each, "input") for each in "ab"), return_exceptions=True)

    run(folder, write)
    path = folder / "requests/requests.sqlite"
    path.write_bytes(path.read_bytes().replace(b"[1234]", b"[1235]"))
    damaged, whole = run(folder, read)
    assert (type(damaged), whole) == (DamagedError, [5678])


def test_a_key_cannot_take_or_evict_anothers_part():
    async def work(db):
        await db.run(add, "modest", bytes(20_000), "a")
        for at in range(20):
            await db.run(add, f"greedy {at:02}", bytes(20_000), "b")
        await db.run(add, "later", bytes(20_000), "a")
        with pytest.raises(FullError):
            await db.run(
                lambda tables: (
                    tables.add("file", "f", "b", is_open=False),
                    tables.put("f", "content", bytes(90_000)),
                    tables.keep_within_limit("b"),
                )
            )
        return [
            [entry for entry, _ in await db.run(Tables.listed, "response", key, None, descending=False)] for key in "ab"
        ]

    limits = Limits(max_bytes=100_000, retention_s=1000, keys=2, evicts=True)
    assert run(None, work, limits) == [["later", "modest"], ["greedy 17", "greedy 18", "greedy 19"]]


def test_a_part_cannot_stand_in_for_another():
    with contextlib.closing(connect(None)) as db:
        add(tables := Tables(db, LIMITS), "a", b"private")
        db.execute("UPDATE parts SET entry = 'b'")
        with pytest.raises(DamagedError):
            tables.get("b", "input")


async def fill_and_empty(db):
    files, entries = Files(db, [""]), []
    with contextlib.suppress(DiskError):
        while True:
            entries.append((await files.create(0, "a", bytes(9 << 20), {"purpose": "batch"}))["id"])
    await db.scrub()
    (db._folder.path / "another program's").write_bytes(bytes(shutil.disk_usage(db._folder.path).free - (8 << 20)))
    for entry in entries:
        await files.delete(0, entry)
    assert entries
    assert shutil.disk_usage(db._folder.path).free > len(entries) * (9 << 20)


@pytest.mark.slow
def test_a_disk_that_uploads_have_filled_is_freed_by_deleting_them(tmp_path):
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=110m tmpfs "$0" && "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, tmp_path, "true"]).returncode:
        pytest.skip("this machine allows no private mounts")
    program = [sys.executable, "-m", "tests.stored.test_database", tmp_path]
    subprocess.run([*mount, tmp_path, *program], check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    run(sys.argv[1], fill_and_empty)
