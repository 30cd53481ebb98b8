"""How many cache blocks a sequence holds. The engine and the worker must agree on it."""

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
    windows: tuple[int, ...]  # of each cache group; 0 where it attends to everything
    step_tokens: int

    def span(self, window: int, computed: int, tokens: int) -> range:
        """The indexes of the blocks that a group holds for a sequence's next step.

        One block stays behind a window, since after a death the engine may be a few tokens behind the worker.
        """
        if not window:
            return range(blocks_for(tokens))
        first = max(first_block_seen(window, computed) - 1, 0)
        return range(first, min(blocks_for(tokens), first + blocks_for(window + self.step_tokens) + 2))

    def blocks_needed(self, tokens: int) -> int:
        """The most that a sequence of this length ever holds."""
        return sum(len(self.span(window, 0, tokens)) for window in self.windows)

    def tokens_held(self, blocks: int) -> int:
        """The longest sequence that fits."""
        lengths = range(0, _ANY_LENGTH_BLOCKS * BLOCK_TOKENS, BLOCK_TOKENS)
        return lengths[bisect.bisect_right(lengths, blocks, key=self.blocks_needed) - 1]
