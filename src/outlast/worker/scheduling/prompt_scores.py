"""Caches recent prompt logprobs. KV blocks hold no logits, so a scored prefix would otherwise be recomputed."""

from typing import TypeAlias

from cachetools import LRUCache

from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.sequence_params import Score
from outlast.worker.sequence import Sequence

_Key: TypeAlias = tuple[bytes, int, int | None]

CACHE_BYTES = 32 << 20


def _bytes_of(scores: list[Score]) -> int:
    return len(scores) * (250 + 80 * len(scores[0].top_ids))


def _key(sequence: Sequence, block: int) -> _Key:
    """A block's cache key. It includes the next block's first token, which this block's last position scores."""
    next_token_id = sequence.token_ids[(block + 1) * BLOCK_TOKENS]
    return sequence.hashes.at(0, block), next_token_id, sequence.params.prompt_logprobs


class PromptScores:
    def __init__(self) -> None:
        self._blocks: LRUCache[_Key, list[Score]] = LRUCache(CACHE_BYTES, _bytes_of)

    def reuse(self, sequence: Sequence) -> None:
        """Advances a waiting sequence past the positions whose prompt logprobs are cached."""
        for block in range(sequence.scored // BLOCK_TOKENS, sequence.unscored.stop // BLOCK_TOKENS):
            if not (scores := self._blocks.get(_key(sequence, block))):
                return
            sequence.reused_scores += scores[sequence.scored % BLOCK_TOKENS :]
            sequence.scored, sequence.block_scores = (block + 1) * BLOCK_TOKENS, []

    def take(self, sequence: Sequence, computed: list[Score]) -> list[Score]:
        """Caches newly computed prompt logprobs, and returns all that are yet to be reported to the engine."""
        for score in computed:
            sequence.block_scores.append(score)
            sequence.scored += 1
            if not sequence.scored % BLOCK_TOKENS:
                scores, sequence.block_scores = sequence.block_scores, []
                if len(scores) == BLOCK_TOKENS and _bytes_of(scores) <= CACHE_BYTES:
                    self._blocks[_key(sequence, sequence.scored // BLOCK_TOKENS - 1)] = scores
        reused, sequence.reused_scores = sequence.reused_scores, []
        return reused + computed
