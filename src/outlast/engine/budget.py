"""Bounds the memory of the running requests, without letting a large one keep small ones out."""

from collections import Counter
from dataclasses import dataclass

from outlast.common.fair_queue import Share

_IMAGES_AHEAD = 8  # requests with images in preparation


@dataclass(slots=True)
class Charge:
    share: Share
    is_from_reserve: bool
    size_bytes: int = 0


class Budget:
    """A main pool for the request at the head of the queue, and a reserve for smaller ones while the head waits.

    The main pool thus drains for a request that needs all of it, while the others keep running.
    """

    def __init__(self, size_bytes: int) -> None:
        self._reserve_bytes = size_bytes // 5
        self._main_bytes = self.worker_bytes = 2 * self._reserve_bytes  # the latter for the worker's copies
        self.image_bytes = self._main_bytes // _IMAGES_AHEAD  # charged for images until their size is known
        self._main_used = self._reserve_used = 0
        self._reserve_used_by: Counter[Share] = Counter()

    def admit(self, size_bytes: int, share: Share, *, is_first: bool) -> Charge | None:
        """Charges a request if it fits. A call gets at most half of what others leave of the reserve."""
        is_from_main = is_first and (not self._main_used or self._main_used + size_bytes <= self._main_bytes)
        free_reserve_bytes = self._reserve_bytes - self._reserve_used
        if not is_from_main and 2 * size_bytes + self._reserve_used_by[share] > free_reserve_bytes:
            return None
        self.resize(charge := Charge(share, not is_from_main), size_bytes)
        return charge

    def resize(self, charge: Charge, size_bytes: int) -> None:
        more, charge.size_bytes = size_bytes - charge.size_bytes, size_bytes
        if not charge.is_from_reserve:
            self._main_used += more
            return
        self._reserve_used += more
        self._reserve_used_by[charge.share] += more
        if not self._reserve_used_by[charge.share]:
            del self._reserve_used_by[charge.share]
