"""Puts a memory file on huge pages, and spreads them over the NUMA nodes of the worker's cores."""

import contextlib
import functools
import os
import sys
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.common import machine

_nodes = functools.cache(machine.numa_nodes)


def place_pages(memory: NDArray[np.uint8], pages: Collection[int]) -> bool:
    """Allocates the huge pages with these numbers. Returns False if some of them got small pages instead.

    Linux puts a page on the node that touches it first. So this thread visits each node in turn, which needs no
    privilege in a container, and leaves any policy from numactl in force.
    """
    if sys.platform != "linux":
        return False
    nodes, all_huge = _nodes(), True
    for node, cpus in enumerate(nodes):
        with _running_on(cpus) if len(nodes) > 1 else contextlib.nullcontext():
            for page in (page for page in pages if page % len(nodes) == node):
                all_huge &= _native.allocate_huge_page(memory[page * _native.HUGE_PAGE_BYTES :])
    return all_huge


@contextlib.contextmanager
def _running_on(cpus: set[int]) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class BlockPages:
    """Allocates a pool's pages just before their first use, since a pool takes memory only as it fills."""

    def __init__(self, blocks: NDArray[np.uint8]) -> None:
        """`blocks` is [blocks, bytes]. Its mapping must start and end on huge pages."""
        self._memory, self._block_bytes = blocks.reshape(-1), blocks.shape[1]
        self._is_placed = np.zeros(len(blocks), bool)

    def place(self, blocks: NDArray[np.int32]) -> None:
        if self._is_placed[blocks].all():
            return
        size, page = self._block_bytes, _native.HUGE_PAGE_BYTES
        fresh = np.unique(blocks[~self._is_placed[blocks]]).tolist()
        pages = {at for block in fresh for at in range(block * size // page, ((block + 1) * size - 1) // page + 1)}
        # Where the system has no huge pages, asking again would only cost time.
        self._is_placed[fresh if place_pages(self._memory, pages) else slice(None)] = True
