"""Counts the KV blocks that a sequence holds. The engine and the worker must agree on the count."""

import bisect
from dataclasses import dataclass

from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.sizes import ceil_div

_ANY_LENGTH_BLOCKS = 1 << 26


def blocks_for(tokens: int) -> int:
    return ceil_div(tokens, BLOCK_TOKENS)


def first_block_seen(window: int, position: int) -> int:
    return max(position + 1 - window, 0) // BLOCK_TOKENS if window else 0


@dataclass(frozen=True)
class CacheGeometry:
    windows: tuple[int, ...]  # each cache group's sliding window; 0 for full attention
    step_tokens: int

    def span(self, window: int, computed: int, tokens: int) -> range:
        """The indexes of the blocks that a group holds for a sequence's next step.

        One extra block is kept behind a sliding window: after a worker crash, the engine may be a few tokens behind.
        """
        if not window:
            return range(blocks_for(tokens))
        first = max(first_block_seen(window, computed) - 1, 0)
        return range(first, min(blocks_for(tokens), first + blocks_for(window + self.step_tokens) + 2))

    def blocks_needed(self, tokens: int) -> int:
        """The most blocks that a sequence of this length ever holds."""
        return sum(len(self.span(window, 0, tokens)) for window in self.windows)

    def tokens_held(self, blocks: int) -> int:
        """The length of the longest sequence that fits in this many blocks."""
        lengths = range(0, _ANY_LENGTH_BLOCKS * BLOCK_TOKENS, BLOCK_TOKENS)
        return lengths[bisect.bisect_right(lengths, blocks, key=self.blocks_needed) - 1]
