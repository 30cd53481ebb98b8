"""Measures what models need of the memory, and sizes their KV caches so that they can be loaded together."""

from collections.abc import Sequence

from msgspec.structs import replace

from outlast.api.resolving.profiles import profiles_of
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.footprint import Footprint
from outlast.common.ipc.messages import Refusal
from outlast.common.ipc.worker_config import WorkerConfig


def measure(config: WorkerConfig) -> Footprint:
    """Sizes a model as its worker will, without loading it. Raises if it cannot fit even alone."""
    if isinstance(profiles := profiles_of(config, is_timed=False), Refusal):
        raise InvalidInputError(profiles.message, "model")
    profile = profiles[0]
    if profile.offloaded or (config.ranks > 1 and profile.footprint.device == "cpu"):
        spread = "experts on the CPU" if profile.offloaded else "tensor parallelism on a CPU"
        raise InvalidInputError(f"The model would run with {spread}, and then needs a server to itself.", "model")
    return profile.footprint


def cache_shares(footprints: Sequence[Footprint], budget_bytes: int) -> list[float]:
    """Returns the part that each model gets of the cache that it would have alone.

    If smaller caches let all the models stay loaded, each shrinks towards its least useful size by the same proportion.
    Otherwise they take turns, and each leaves half of what its weights do not need to the smaller ones.
    """
    spare = budget_bytes - sum(each.fixed_bytes + each.least_cache_bytes for each in footprints)
    wanted = sum(each.cache_bytes - each.least_cache_bytes for each in footprints)

    def size(each: Footprint) -> float:
        if spare < 0:
            return max((budget_bytes - each.fixed_bytes) / 2, each.least_cache_bytes)
        return each.least_cache_bytes + (each.cache_bytes - each.least_cache_bytes) * spare / max(wanted, 1)

    return [min(size(each) / each.cache_bytes, 1) if each.cache_bytes else 1 for each in footprints]


def with_cache_share(config: WorkerConfig, alone: Footprint, share: float) -> WorkerConfig:
    return replace(config, cache_bytes=int(share * alone.kv_bytes), state_share=share)
