"""Packed weights come from disk only if they are whole, and are those of the checkpoint as it is now."""

import logging
import os
import shutil
import signal

import numpy as np
import pytest

from outlast import LLM, EngineArgs, InvalidInputError, _native
from outlast.api.resolving import settings
from outlast.common.disk_cache import DiskCache
from outlast.common.logs import logger, warn_once
from outlast.common.machine import memory_file
from outlast.worker.disk import keys, weights
from tests.disk_cache.programs import count, files, flip, prompt, run
from tests.models.test_identity import FAMILY
from tests.support import wait_until

PAGE = _native.HUGE_PAGE_BYTES


@pytest.fixture
def log(caplog):
    warn_once.cache_clear()
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "outlast"):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.slow
def test_a_model_and_its_draft_start_from_disk_and_outlive_their_files(tiny, llm, tmp_path, log):
    def start():
        log.clear()
        return LLM(tiny, state_dir=tmp_path, draft_model=tiny, enable_prefix_caching=False)

    expected = run(llm, prompt(1))[0], 0
    start().shutdown()
    assert (count(tmp_path, "weights"), "from state_dir" in log.text) == (2, False)
    with start() as restored:
        assert log.text.count("GiB from state_dir") >= 2
        first, second = files(tmp_path, "weights")
        first.write_bytes(bytes(first.stat().st_size))
        os.truncate(second, 100)
        assert run(restored, prompt(1)) == expected
        os.kill(restored.stats().worker_pid, signal.SIGKILL)
        assert run(restored, prompt(1)) == expected
    with start() as repacked:
        assert run(repacked, prompt(1)) == expected
        assert "from state_dir" not in log.text
    assert [path.stat().st_size > PAGE for path in files(tmp_path, "weights")] == [True, True]
    assert count(tmp_path, "blocks") == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda pieces: None,
        lambda pieces: flip(pieces[2], PAGE // 2),
        lambda pieces: flip(pieces[0], 20),  # in the identity
        lambda pieces: os.truncate(pieces[1], PAGE // 2),
        lambda pieces: shutil.copyfile(pieces[1], pieces[2]),
        lambda pieces: pieces[1].unlink(),
    ],
)
def test_pieces_fill_the_memory_file_exactly_or_leave_it_without_a_header(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(weights, "_PIECE_BYTES", PAGE)
    cache, data = DiskCache(str(tmp_path / "caches"), 1 << 30), np.random.default_rng(0).bytes(3 * PAGE)
    with open(memory_file("a"), "r+b", 0) as packed, open(memory_file("b"), "r+b", 0) as empty:
        packed.write(data)
        source, target = (weights.WeightPieces(cache, b"key", each.fileno(), len(data)) for each in (packed, empty))
        source.save()
        before = [path.read_bytes() for path in sorted(files(tmp_path, "weights"))]
        damage(sorted(files(tmp_path, "weights")))
        is_whole = before == [path.read_bytes() for path in sorted(files(tmp_path, "weights"))]
        assert target.restore(2, lambda share: None) == is_whole
        assert any(os.pread(empty.fileno(), 64, 0)) == is_whole
        source.save()
        assert target.restore(2, lambda share: None)
        assert os.pread(empty.fileno(), 4 * PAGE, 0) == data


def test_the_key_sees_one_changed_byte_under_the_same_size_and_mtime(tiny, tmp_path, monkeypatch):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    config, found = settings.resolve(EngineArgs(str(path.parent))).worker, path.stat()
    monkeypatch.setattr(keys, "_TICK_NS", 10**11)
    assert keys.checkpoint_key(config) is None  # too fresh to be told from the next change
    monkeypatch.undo()
    before = wait_until(lambda: keys.checkpoint_key(config))
    assert keys.checkpoint_key(config) == before
    flip(path)
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
    assert wait_until(lambda: keys.checkpoint_key(config)) != before


def test_the_key_covers_a_users_own_family(tiny, tmp_path):
    def key(comment):
        (path := tmp_path / f"mine{len(comment)}.py").write_text(FAMILY.format("silu") + comment)
        return keys.reading_key(settings.resolve(EngineArgs(tiny, model_family=f"{path}:Mine")).worker)

    assert key("") != key("# edited")


@pytest.mark.parametrize("bad", [{"state_dir": ""}, {"state_dir": " "}, {"state_dir": 1}, {"disk_cache_bytes": -1}])
def test_a_bad_option_is_refused_by_name(tiny, bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        settings.resolve(EngineArgs(tiny, **bad))


def test_what_cannot_use_the_caches_says_so(tiny, tmp_path, log):
    on_torch = settings.resolve(EngineArgs(tiny, state_dir=tmp_path, backend="torch"))
    on_replicas = settings.resolve(EngineArgs(tiny, state_dir=tmp_path), "native")
    turned_off = settings.resolve(EngineArgs(tiny, state_dir=tmp_path, disk_cache_bytes=0))
    assert all(each.state_folder and not each.worker.disk_cache for each in (on_torch, on_replicas, turned_off))
    assert "on the torch backend keeps neither" in log.text
    assert "on replicas keeps neither" in log.text
