"""The KV cache's layout, and the persistent input buffers that describe one step's batch."""

import itertools
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.common.cache_geometry import blocks_for

Indices: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]

ROTARY_AXES = 3  # M-RoPE's time, row and column, which are equal for text tokens
MAX_HEAD_DIM = 512
NO_STATE = -1  # a state slot that reads as zeros and saves nothing


@dataclass(frozen=True)
class IndexSpec:
    """Sparse attention's index: a pooled key for each group of adjacent tokens, kept in the block of those tokens."""

    dim: int
    group_tokens: int  # 2, 4, 8 or 16
    top_k: int  # the complete groups that a query attends to


@dataclass(frozen=True)
class CacheSpec:
    """The shape of an attention layer's KV cache, and its sliding window."""

    kv_heads: int
    head_dim: int
    window: int = 0  # the tokens that a query sees, its own included; 0 for all
    # Latent attention, if not 0: there is one head, whose value is its key without this many more dimensions.
    rotated_dim: int = 0
    index: IndexSpec | None = None

    @property
    def key_dim(self) -> int:
        return self.head_dim + self.rotated_dim

    @property
    def token_values(self) -> int:
        """The numbers that one layer keeps for each token."""
        pooled = self.index.dim // self.index.group_tokens if self.index else 0
        return self.key_dim if self.rotated_dim else 2 * self.kv_heads * self.head_dim + pooled


@dataclass(frozen=True)
class CacheGroup:
    """Layers with the same spec, which share a sequence's block table. All groups allocate from one block pool."""

    spec: CacheSpec
    layers: int


@dataclass(frozen=True)
class StateSpec:
    """The shape of a recurrent layer's state: the convolution's last inputs, and one matrix per value head.

    The names are Gated DeltaNet's. In Mamba-2 a key head is a group, with B as its key and C as its query.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the rows that the convolution spans: its kernel size, unless it is dilated

    @classmethod
    def of_convolution(cls, channels: int, taps: int) -> "StateSpec":
        """A state without matrices."""
        return cls(0, 1, 0, channels, taps)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class CacheLayer:
    group: int  # unused for a recurrent layer
    index: int  # within the group, or among the recurrent states
    is_borrowed: bool = False  # KV sharing: the layer reads the cache that an earlier layer writes
    history: int | None = None  # the index of one more recurrent state, which holds the layer's last few inputs


class Batch:
    """A step's inputs. Recordings hold the addresses of these buffers, so they are updated in place.

    A step has one row per token. Sequence s owns rows row_starts[s] to row_starts[s + 1],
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
        self.token_types = zeros(max_rows)  # in an encoder, 1 for the second text of a pair
        self.rotary_positions = zeros(max_rows, ROTARY_AXES)
        self.is_long = zeros(max_rows)  # LongRoPE: the row's sequence is longer than `Rotary.short_context`
        self.visible_ends = zeros(max_rows)  # in bidirectional attention, one past the last position that a row sees
        self.slots = zeros(groups, max_rows)  # block * BLOCK_TOKENS + offset
        self.row_starts = zeros(max_sequences + 1)
        self.context_lengths = zeros(max_sequences)
        self.block_tables = zeros(groups, max_sequences, max_blocks)
        # State slots. A sequence starts from its first row's source, and only its last row may overwrite that slot.
        self.state_sources, self.state_saves = zeros(max_rows), zeros(max_rows)
        self.is_image = zeros(max_rows)
        self.image_features: Floats = np.zeros((image_depth, max_rows, image_width), np.float32)
        self.adapter_slots = zeros(max_rows)  # each row's LoRA slot; 0 for none
        self.logit_rows = zeros(max_logit_rows)  # the rows that the LM head runs on
        self.logit_adapter_slots = zeros(max_logit_rows)

    def count_sequences(self, rows: int) -> int:
        """The sequences in a step of that many rows."""
        return int((self.row_starts == rows).argmax())

    def extent(self, rows: int) -> tuple[int, int, int]:
        """The rows, the sequences and the longest block table of a step of that many rows."""
        sequences = self.count_sequences(rows)
        return rows, sequences, blocks_for(int(self.context_lengths[:sequences].max()))

    def used(self, rows: int, sequences: int, blocks: int) -> list[Indices]:
        """Views of all that the layers read in a step of that extent, once its tokens and images are embedded."""
        by_row = self.positions, self.rotary_positions, self.is_long, self.visible_ends, self.is_image
        return [
            *(buffer[:rows] for buffer in (*by_row, self.state_sources, self.state_saves, self.adapter_slots)),
            self.slots[:, :rows],
            self.row_starts[: sequences + 1],
            self.context_lengths[:sequences],
            self.block_tables[:, :sequences, :blocks],
        ]


def adapter_runs(slots: Indices | None, rows: int | None) -> list[tuple[int, slice]]:
    """Returns (slot, rows) for each run of adjacent rows that share a LoRA adapter."""
    if slots is None:
        return []
    cuts = [0, *(np.flatnonzero(np.diff(slots[:rows])) + 1).tolist(), len(slots[:rows])]
    return [(int(slots[start]), slice(start, end)) for start, end in itertools.pairwise(cuts) if slots[start]]
