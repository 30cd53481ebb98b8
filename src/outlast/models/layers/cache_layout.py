"""Assigns each layer its place in the KV cache or in the recurrent state."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from outlast.backends.batch import CacheGroup, CacheLayer, CacheSpec, StateSpec
from outlast.common.errors import InvalidInputError
from outlast.common.sizes import ceil_div
from outlast.models.layers.blocks import Attention, DeltaNet
from outlast.models.layers.recurrent import Mamba2, ShortConvolution

Mixer: TypeAlias = Attention | DeltaNet | Mamba2 | ShortConvolution  # the part of a layer that sees earlier tokens

_MAX_GROUPS = 12


class CacheLayout:
    """Splits layers into cache groups of about equal bytes per token, so that all groups can share one block pool."""

    def __init__(self, layers: Sequence[Mixer]) -> None:
        counts = Counter(each.cache for each in layers if isinstance(each, Attention) and each.borrows_from is None)
        states = Counter(each.cache for each in layers if not isinstance(each, Attention))
        if not counts or len(states) > 1:
            raise InvalidInputError("A model needs a layer with attention, and states of one shape.", "model")
        self.state: StateSpec | None = next(iter(states), None)
        self.state_layers = states.total()
        self.places: list[CacheLayer] = []
        sizes, numbers, seen = _group_sizes(counts), dict[tuple[CacheSpec, int], int](), Counter[object]()
        for layer in layers:
            if not isinstance(layer, Attention):
                place = CacheLayer(0, seen[layer.cache])
            elif layer.borrows_from is not None:
                kv_source = self.places[layer.borrows_from]
                place = CacheLayer(kv_source.group, kv_source.index, is_borrowed=True)
            else:
                group, index = divmod(seen[layer.cache], sizes[layer.cache])
                place = CacheLayer(numbers.setdefault((layer.cache, group), len(numbers)), index)
            self.places.append(place)
            seen[layer.cache] += not place.is_borrowed
        self.groups = [CacheGroup(spec, sizes[spec]) for spec, _ in numbers]


def _group_sizes(counts: Counter[CacheSpec]) -> dict[CacheSpec, int]:
    """Chooses the number of layers per cache group for each spec."""
    widths = {spec: spec.token_values for spec in counts}

    def cost(block: int) -> tuple[bool, int, int]:
        groups = sum(ceil_div(counts[spec], block // width) for spec, width in widths.items())
        return groups > _MAX_GROUPS, groups * block, groups

    blocks = {width * layers for spec, width in widths.items() for layers in range(1, counts[spec] + 1)}
    best = min((block for block in blocks if block >= max(widths.values())), key=cost)
    return {spec: min(best // width, counts[spec]) for spec, width in widths.items()}
