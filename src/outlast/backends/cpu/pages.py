"""Puts a memory file on huge pages, and spreads them over the NUMA nodes of the worker's cores."""

import functools
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from outlast import _native
from outlast.common import machine
from outlast.common.sizes import round_up

_nodes = functools.cache(machine.numa_nodes)
_MOST_THREADS = 8


def place_pages(memory: NDArray[np.uint8], pages: Collection[int]) -> bool:
    """Allocates the huge pages with these numbers. Returns False if some of them got small pages instead.

    Linux puts a page on the node that touches it first, so each thread here is bound to one. That needs no privilege
    in a container, and leaves any policy from numactl in force.
    """
    if not machine.HAS_HUGE_PAGES:
        return False
    nodes = _nodes()
    threads = round_up(min(sum(map(len, nodes)), _MOST_THREADS), len(nodes))
    shares: defaultdict[int, list[int]] = defaultdict(list)
    for page in pages:
        shares[page % threads].append(page)

    def allocate(thread: int) -> bool:
        if len(nodes) > 1:
            machine.bind_to_cpus(nodes[thread % len(nodes)])
        are_huge = [_native.allocate_huge_page(memory[page * _native.HUGE_PAGE_BYTES :]) for page in shares[thread]]
        return all(are_huge)

    with ThreadPoolExecutor(threads) as pool:
        return False not in list(pool.map(allocate, shares))


class BlockPages:
    """Allocates a pool's pages just before their first use, since a pool takes memory only as it fills."""

    def __init__(self, blocks: NDArray[np.uint8]) -> None:
        """`blocks` is [blocks, bytes]. Its mapping must start and end on huge pages."""
        self._memory, self._block_bytes = blocks.reshape(-1), blocks.shape[1]
        self._is_placed = np.zeros(len(blocks), bool)
        self._pages: set[int] = set()

    def place(self, blocks: NDArray[np.int32]) -> None:
        if self._is_placed[blocks].all():
            return
        size, page = self._block_bytes, _native.HUGE_PAGE_BYTES
        fresh = np.unique(blocks[~self._is_placed[blocks]]).tolist()
        pages = {at for block in fresh for at in range(block * size // page, ((block + 1) * size - 1) // page + 1)}
        are_huge = pages <= self._pages or place_pages(self._memory, pages - self._pages)
        self._pages |= pages
        # Where the system has no huge pages, asking again would only cost time.
        self._is_placed[fresh if are_huge else slice(None)] = True
