"""The layout of the KV cache, and the fixed buffers that describe a step."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int32]


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps for each token."""

    kind: Literal["full"]
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class CacheGroup:
    """Layers with the same spec. They share one pool of blocks and one block table per sequence."""

    spec: CacheSpec
    layers: int


@dataclass(frozen=True)
class CacheLayer:
    group: int
    index: int  # within the group


class Batch:
    """All that varies between steps. A recording holds these buffers, so they are written in place.

    A step is a list of rows, one for each token. Sequence s owns rows row_starts[s] to row_starts[s + 1],
    which are the last of its context_lengths[s] tokens.
    """

    def __init__(self, *, max_rows: int, max_sequences: int, max_blocks: int, max_logit_rows: int, groups: int) -> None:
        def zeros(*shape: int) -> Indices:
            return np.zeros(shape, np.int32)

        self.token_ids = zeros(max_rows)
        self.positions = zeros(max_rows)  # for the rotary embedding; the cache goes by slots
        self.slots = zeros(groups, max_rows)  # block * BLOCK_TOKENS + offset
        self.row_starts = zeros(max_sequences + 1)
        self.context_lengths = zeros(max_sequences)
        self.block_tables = zeros(groups, max_sequences, max_blocks)
        self.logit_rows = zeros(max_logit_rows)  # the rows that the head is run on
