"""Bounds the memory of the requests that have been prepared, without letting a large one keep small ones out."""

from collections import Counter
from dataclasses import dataclass

from outlast.common.share import Share
from outlast.engine.request import Job, Request
from outlast.inputs.rules import logprob_entries

_BYTES_PER_TOKEN = 48  # a Python integer in a list
_BYTES_PER_LISTED_ID = 100  # in a set or a dict, and sometimes in two
_BYTES_PER_LOGPROB = 250
_IMAGES_AHEAD = 8  # requests with images in preparation


@dataclass(slots=True)
class Charge:
    total_bytes: int
    branch_bytes: int  # what the worker holds for each of the request's sequences
    share: Share
    is_from_reserve: bool = False


class Budget:
    """The first request in line draws on the main part. While it cannot, smaller ones draw on the reserve.

    So the main part drains for a request that needs all of it, and the others go on meanwhile.
    """

    def __init__(self, size_bytes: int) -> None:
        self._reserve_bytes = size_bytes // 5
        self._main_bytes = self.worker_bytes = 2 * self._reserve_bytes  # the latter for the worker's copies
        self._image_bytes = self._main_bytes // _IMAGES_AHEAD  # charged until their size is known
        self._main_used = self._reserve_used = 0
        self._reserve_used_by: Counter[Share] = Counter()

    def admit(self, request: Request, *, is_first: bool) -> Charge | None:
        """A call gets at most half of what the others leave of the reserve, so some of it is always left."""
        charge = _estimate(request)
        size = charge.total_bytes + self._image_bytes * bool(request.prompt.images)
        if not is_first or (self._main_used and self._main_used + size > self._main_bytes):
            if 2 * size + self._reserve_used_by[request.share] > self._reserve_bytes - self._reserve_used:
                return None
            charge.is_from_reserve = True
        charge.total_bytes = 0
        self._add(charge, size)
        return charge

    def correct(self, charge: Charge, request: Request, job: Job) -> None:
        """Adds what only preparation can tell."""
        rules = job.wording.rules
        size = len(rules.grammar or "")
        if request.prompt.images:
            size += sum(len(tile.pixels) for tile in rules.tiles) + len(job.prompt_token_ids) * _BYTES_PER_TOKEN
            self._add(charge, -self._image_bytes)
        charge.branch_bytes += size
        self._add(charge, size)

    def release(self, charge: Charge) -> None:
        self._add(charge, -charge.total_bytes)

    def _add(self, charge: Charge, size: int) -> None:
        charge.total_bytes += size
        if not charge.is_from_reserve:
            self._main_used += size
            return
        self._reserve_used += size
        self._reserve_used_by[charge.share] += size
        if not self._reserve_used_by[charge.share]:
            del self._reserve_used_by[charge.share]


def _estimate(request: Request) -> Charge:
    """From the request as it came. One choice's output is left out, since the KV cache bounds what is running."""
    params, prompt_tokens = request.params, request.prompt.size
    lists = (params.stop_token_ids, params.allowed_token_ids, params.logit_bias, *(params.bad_words or ()))
    branch_bytes = prompt_tokens * _BYTES_PER_TOKEN + sum(len(items or ()) for items in lists) * _BYTES_PER_LISTED_ID
    kept_tokens = (params.width - 1) * (params.max_tokens or 0)
    logprobs = logprob_entries(params, prompt_tokens, kept_tokens)
    total_bytes = branch_bytes + kept_tokens * _BYTES_PER_TOKEN + logprobs * _BYTES_PER_LOGPROB
    return Charge(total_bytes, branch_bytes, request.share)
