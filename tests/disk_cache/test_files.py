"""The size limit, expiry and deletion, on real files."""

import os
import random
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from outlast.common.disk_cache import DiskCache, NoRoomError, drop_blocks, open_disk_cache
from outlast.common.state_folder import open_state_folder
from outlast.frontend.cache_scopes import CacheScopes
from outlast.worker.cache.block_index import BlockIndex
from outlast.worker.cache.disk_tier import Offer
from outlast.worker.disk import block_reader
from outlast.worker.disk.block_files import BlockFiles, GroupMemory
from outlast.worker.plan import BlocksRead, ReadBlocks
from tests.disk_cache.programs import files
from tests.simulator.fakes import new_memory
from tests.support import wait_until

PAGE, DAY_NS = 4096, 24 * 3600 * 10**9


@pytest.fixture
def cache(tmp_path):
    return DiskCache(str(tmp_path / "caches"), 20 * PAGE)


def put(cache, name, pages=1, *, owner="", kind="blocks", age_ns=0):
    cache.put(path := f"{cache.group(kind, owner)}/{name}", [bytes(pages * PAGE)], time.time_ns() - age_ns)
    return Path(path)


def hash_of(number):
    return number.to_bytes(31) + bytes(1)


def block_files(cache, blocks, values=16, used_bytes=None):
    index = BlockIndex(memory := new_memory(blocks, values))
    store = BlockFiles(cache, b"model", {0: GroupMemory(index, used_bytes or index.block_bytes)})
    store.scan()
    return store, index, memory.blocks


def test_the_least_recently_used_go_first_whatever_their_kind(cache, tmp_path):
    weights = put(cache, "0", 5, kind="weights", age_ns=DAY_NS)
    blocks = [put(cache, number, age_ns=(30 - number) * 10**9) for number in range(15)]
    assert weights.exists()
    put(cache, "more", 6)
    assert [path.exists() for path in (weights, *blocks)] == [False] * 4 + [True] * 12
    with pytest.raises(NoRoomError):
        put(cache, "too large", 21)
    assert len(files(tmp_path, "blocks")) == 13
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path(cache.root).rglob("*")} == {0o600, 0o700}


def test_writers_share_the_limit_even_if_its_count_is_damaged(cache, tmp_path):
    def write(owner):
        for number in range(50):
            put(cache, number, 1 + number % 3, owner=owner)
            if number % 20 == 0:
                Path(cache.root, "usage").write_text("damaged")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    assert 10 * PAGE < sum(path.stat().st_size for path in files(tmp_path, "blocks")) <= 20 * PAGE


def test_opening_the_folder_sweeps_what_has_expired_or_was_torn_and_nothing_else(cache, tmp_path):
    fresh = put(cache, "fresh", age_ns=6 * DAY_NS)
    old, future = put(cache, "old", owner="a", age_ns=8 * DAY_NS), put(cache, "future", age_ns=-8 * DAY_NS)
    (torn := fresh.with_name("unfinished")).write_text("half")
    (foreign := Path(cache.root, "weights", "llama", "model.bin")).parent.mkdir(parents=True)
    foreign.touch()
    os.utime(foreign, (0, 0))
    open_disk_cache(folder := open_state_folder(tmp_path), cache.limit_bytes)
    wait_until(lambda: not old.parent.exists())
    assert [path.exists() for path in (fresh, foreign, future, torn)] == [True, True, False, False]
    open_disk_cache(folder, 0)
    wait_until(lambda: not fresh.exists())
    del folder
    wait_until(lambda: "outlast-sweeper" not in [thread.name for thread in threading.enumerate()])


def test_a_deleted_owner_keeps_no_block_even_if_some_are_on_their_way(tmp_path):
    cache, folder = DiskCache(str(tmp_path / "caches"), 1 << 30), open_state_folder(tmp_path)
    store, index, _ = block_files(cache, 400)
    for block in range(400):
        index.record(block, hash_of(block))
    store.offer(Offer("other", 0, [hash_of(0)], [0]))
    store.offer(Offer("deleted", 1, list(map(hash_of, range(1, 400))), range(1, 400)))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(store.write_offered)
        wait_until(lambda: len(store.stored) > 2)
        drop_blocks(folder, "deleted")
        drop_blocks(folder, "deleted")
        writing.result()
    store.offer(Offer("deleted", 1, [hash_of(1)], [1]))
    store.write_offered()
    assert [path.name[-64:] for path in files(tmp_path, "blocks")] == [hash_of(0).hex()]


def test_a_block_that_is_overwritten_while_it_is_written_is_never_stored_wrongly(tmp_path):
    store, index, blocks = block_files(DiskCache(str(tmp_path / "caches"), 1 << 30), 1, values=1 << 15)
    rng, is_done = random.Random(0), threading.Event()

    def write():
        while not is_done.is_set():
            store.write_offered()

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        for number in range(250):
            blocks[0] = number  # with the last one's record still in place
            index.record(0, hash_of(number))
            store.offer(Offer("", 0, [hash_of(number)], [0]))
            time.sleep(rng.choice([0, 1e-5, 1e-4, 1e-3]))
        is_done.set()
        writing.result()
    store.write_offered()
    assert store.stored
    assert all((store.read(each).contents == each[-2]).all() for each in list(store.stored))


def test_another_requests_leftovers_in_a_block_stay_off_the_disk(cache, tmp_path):
    store, index, blocks = block_files(cache, 1, used_bytes=100)
    blocks[0] = np.frombuffer(b"o" * 100 + b"secret!" * 4, np.uint8)
    index.record(0, hash_of(1))
    store.offer(Offer("", 0, [hash_of(1)], [0]))
    store.write_offered()
    assert b"secret" not in files(tmp_path, "blocks")[0].read_bytes()
    assert store.read(hash_of(1)).contents.tobytes() == b"o" * 100 + bytes(28)


def test_a_disk_that_hangs_holds_up_no_step_and_is_given_up_on(cache, tmp_path, monkeypatch):
    store, index, _ = block_files(cache, 2)
    index.record(0, hash_of(1))
    store.offer(Offer("", 0, [hash_of(1)], [0]))
    store.write_offered()
    [path] = files(tmp_path, "blocks")
    path.unlink()
    os.mkfifo(path)  # which nobody writes to
    reader, tasks = block_reader.BlockReader(store, 1, lambda blocks: None), [ReadBlocks(1, 0, ((hash_of(1), 1),))]
    try:
        assert reader.run(tasks, is_idle=False) == reader.run(tasks, is_idle=True) == [False]
        monkeypatch.setattr(block_reader, "_PATIENCE_S", 0)
        assert reader.run(tasks, is_idle=False) == [BlocksRead(frozenset([hash_of(1)]))]
    finally:
        path.write_bytes(b"")


def test_a_key_keeps_its_own_scope_across_restarts_until_it_is_reset(tmp_path):
    def start(*keys):
        scopes = CacheScopes(open_state_folder(tmp_path))
        scopes.name_tenants(keys)
        return scopes

    def scopes_of(*keys):
        return list(map(start(*keys).of, range(4)))

    no_key, ann, bob, unnamed = scopes_of("ann", "bob")
    assert scopes_of("bob", "ann")[:3] == [no_key, bob, ann]
    assert len({no_key, ann, bob, unnamed, *scopes_of("eve")[1:]}) == 7
    assert start("ann").reset(1)
    assert scopes_of("ann", "bob")[1] not in (ann, bob)
    assert scopes_of("ann", "bob")[2] == bob
    for path in (tmp_path / "salts").iterdir():  # a lost salt must not bring back the first
        path.write_bytes(bytes(16))
    assert len({no_key, ann, bob, *scopes_of("ann", "bob")[:3]}) == 6
