"""Assigns each layer its place in the KV cache or in the recurrent state."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from outlast.backends.batch import CacheGroup, CacheLayer, CacheSpec, StateSpec
from outlast.common.errors import InvalidInputError
from outlast.common.sizes import ceil_div
from outlast.models.layers.blocks import Attention, DeltaNet, EncoderAttention
from outlast.models.layers.ngrams import NgramBlock
from outlast.models.layers.recurrent import Mamba2, ShortConvolution
from outlast.models.layers.sparse import SparseAttention

Mixer: TypeAlias = Attention | DeltaNet | Mamba2 | ShortConvolution  # the part of a layer that sees earlier tokens

_MAX_GROUPS = 12


class CacheLayout:
    """Splits layers into cache groups of about equal bytes per token, so that all groups can share one block pool."""

    def __init__(self, layers: Sequence[Mixer], ngram_blocks: Sequence[NgramBlock] = ()) -> None:
        counts = Counter(each.cache for each in layers if isinstance(each, Attention) and each.borrows_from is None)
        if not counts:
            raise InvalidInputError("A model needs a layer with attention.", "model")
        if all(isinstance(each, EncoderAttention) for each in layers):
            counts.clear()
        parts: list[Mixer | NgramBlock] = [*layers, *ngram_blocks]
        states = Counter(each.cache for each in parts if not isinstance(each, Attention))
        states.update(each.history for each in parts if isinstance(each, SparseAttention | NgramBlock))
        # The shapes of the recurrent states, and how many of each a sequence has. They are numbered in this order.
        self.state: tuple[StateSpec, ...] = tuple(states)
        self.state_layers = tuple(states.values())
        firsts = itertools.accumulate(self.state_layers, initial=0)
        indexes = dict(zip(states, map(itertools.count, firsts), strict=False))
        places: list[CacheLayer] = []
        sizes, numbers, seen = _group_sizes(counts), dict[tuple[CacheSpec, int], int](), Counter[CacheSpec]()
        for part in parts:
            if isinstance(part, EncoderAttention):
                place = CacheLayer(0, 0)  # which nothing reads
            elif not isinstance(part, Attention):
                place = CacheLayer(0, next(indexes[part.cache]))
            elif part.borrows_from is not None:
                place = replace(places[part.borrows_from], is_borrowed=True)
            else:
                group, index = divmod(seen[part.cache], sizes[part.cache])
                place = CacheLayer(numbers.setdefault((part.cache, group), len(numbers)), index)
                seen[part.cache] += 1
            if isinstance(part, SparseAttention | NgramBlock):
                place = replace(place, history=next(indexes[part.history]))
            places.append(place)
        self.places, self.ngram_places = places[: len(layers)], places[len(layers) :]
        self.groups = [CacheGroup(spec, sizes[spec]) for spec, _ in numbers]


def _group_sizes(counts: Counter[CacheSpec]) -> dict[CacheSpec, int]:
    """Chooses the number of layers per cache group for each spec."""
    widths = {spec: spec.token_values for spec in counts}

    def cost(block: int) -> tuple[bool, int, int]:
        groups = sum(ceil_div(counts[spec], block // width) for spec, width in widths.items())
        return groups > _MAX_GROUPS, groups * block, groups

    blocks = {width * layers for spec, width in widths.items() for layers in range(1, counts[spec] + 1)}
    best = min((block for block in blocks if block >= max(widths.values())), key=cost, default=0)
    return {spec: min(best // width, counts[spec]) for spec, width in widths.items()}
