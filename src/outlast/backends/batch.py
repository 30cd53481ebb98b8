"""The layout of the KV cache, and the fixed buffers that describe a step."""

import itertools
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]

ROTARY_AXES = 3  # time, row and column; in text they are equal
MAX_HEAD_DIM = 512
NO_STATE = -1  # as a slot: reads as zeros, and saves nothing


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps for each token, and for how long."""

    kv_heads: int
    head_dim: int
    window: int = 0  # the tokens that a query sees, its own included; 0 for all


@dataclass(frozen=True)
class CacheGroup:
    """Layers with the same spec, which share a sequence's block table. All groups draw on one pool of blocks."""

    spec: CacheSpec
    layers: int


@dataclass(frozen=True)
class StateSpec:
    """What a delta-net layer keeps of a sequence, however long: its convolution's last inputs, and a matrix a head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class CacheLayer:
    group: int  # meaningless for a layer with state
    index: int  # within the group, or among the layers with state
    is_borrowed: bool = False  # an earlier layer fills it


class Batch:
    """All that varies between steps. A recording holds these buffers, so they are written in place.

    A step is a list of rows, one for each token. Sequence s owns rows row_starts[s] to row_starts[s + 1],
    which are the last of its context_lengths[s] tokens.
    """

    def __init__(
        self,
        *,
        max_rows: int,
        max_sequences: int,
        max_blocks: int,
        max_logit_rows: int,
        groups: int,
        image_width: int = 0,
        image_depth: int = 1,
    ) -> None:
        def zeros(*shape: int) -> Indices:
            return np.zeros(shape, np.int32)

        self.token_ids = zeros(max_rows)
        self.positions = zeros(max_rows)
        self.rotary_positions = zeros(max_rows, ROTARY_AXES)
        self.is_long = zeros(max_rows)  # the row's sequence is past the model's short context
        self.visible_ends = zeros(max_rows)  # the position after the last that a row sees, in a layer that sees ahead
        self.slots = zeros(groups, max_rows)  # block * BLOCK_TOKENS + offset
        self.row_starts = zeros(max_sequences + 1)
        self.context_lengths = zeros(max_sequences)
        self.block_tables = zeros(groups, max_sequences, max_blocks)
        # A sequence starts from the slot at its first row. Only its last row may save into that one.
        self.state_sources, self.state_saves = zeros(max_rows), zeros(max_rows)
        self.is_image = zeros(max_rows)
        self.image_features: Floats = np.zeros((image_depth, max_rows, image_width), np.float32)
        self.adapter_slots = zeros(max_rows)  # 0 for none
        self.logit_rows = zeros(max_logit_rows)  # the rows that the head is run on
        self.logit_adapter_slots = zeros(max_logit_rows)


def adapter_runs(slots: Indices | None, rows: int | None) -> list[tuple[int, slice]]:
    """Each run of neighbouring rows that share an adapter, with its slot."""
    if slots is None:
        return []
    cuts = [0, *(np.flatnonzero(np.diff(slots[:rows])) + 1).tolist(), len(slots[:rows])]
    return [(int(slots[start]), slice(start, end)) for start, end in itertools.pairwise(cuts) if slots[start]]
