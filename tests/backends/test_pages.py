import os

import numpy as np
import pytest

from outlast import _native
from outlast.backends.cpu import pages
from outlast.common import machine

pytestmark = pytest.mark.linux

PAGE = _native.HUGE_PAGE_BYTES


@pytest.fixture
def file():
    fd = _native.create_memory_file("test")
    os.ftruncate(fd, 8 * PAGE)
    yield fd
    os.close(fd)


@pytest.mark.skipif(len(machine.allowed_cpus()) < 2, reason="needs two CPUs")
def test_pages_are_first_touched_from_each_node_in_turn(file, monkeypatch):
    allowed, memory, touched = os.sched_getaffinity(0), _native.map_file(file, 8 * PAGE, writable=True), {}
    nodes = [{cpu} for cpu in sorted(allowed)[:2]]

    def allocate(page):
        touched[(page.ctypes.data - memory.ctypes.data) // PAGE] = os.sched_getaffinity(0)
        return True

    monkeypatch.setattr(pages, "_nodes", lambda: nodes)
    monkeypatch.setattr(_native, "allocate_huge_page", allocate)
    pages.place_pages(memory, range(8))
    assert touched == dict(enumerate(4 * nodes))
    assert os.sched_getaffinity(0) == allowed


def test_a_pool_takes_memory_only_for_the_blocks_in_use_and_keeps_their_contents(file):
    blocks = _native.map_file(file, 8 * PAGE, writable=True)[: 6 * PAGE].reshape(8, -1)
    blocks[1, ::4096] = 7
    pages.BlockPages(blocks).place(np.array([[1, 1, 7]], np.int32))
    assert os.fstat(file).st_blocks * 512 == 3 * PAGE
    assert (blocks[1, ::4096] == 7).all()
