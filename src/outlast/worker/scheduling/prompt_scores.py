"""Keeps recent prompt logprobs. A cached block has no logits, so without them a scored prefix is computed again."""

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
    """A block's last position scores the first token of the next."""
    next_token_id = sequence.token_ids[(block + 1) * BLOCK_TOKENS]
    return sequence.hashes.at(0, block), next_token_id, sequence.params.prompt_logprobs


class PromptScores:
    def __init__(self) -> None:
        self._blocks: LRUCache[_Key, list[Score]] = LRUCache(CACHE_BYTES, _bytes_of)

    def reuse(self, sequence: Sequence) -> None:
        """Moves a waiting sequence past the positions whose scores are here."""
        for block in range(sequence.scored // BLOCK_TOKENS, sequence.unscored.stop // BLOCK_TOKENS):
            if not (scores := self._blocks.get(_key(sequence, block))):
                return
            sequence.reused_scores += scores[sequence.scored % BLOCK_TOKENS :]
            sequence.scored, sequence.block_scores = (block + 1) * BLOCK_TOKENS, []

    def take(self, sequence: Sequence, computed: list[Score]) -> list[Score]:
        """Keeps the scores of its next positions, and returns all that the engine has not been told."""
        for score in computed:
            sequence.block_scores.append(score)
            sequence.scored += 1
            if not sequence.scored % BLOCK_TOKENS:
                scores, sequence.block_scores = sequence.block_scores, []
                if len(scores) == BLOCK_TOKENS and _bytes_of(scores) <= CACHE_BYTES:
                    self._blocks[_key(sequence, sequence.scored // BLOCK_TOKENS - 1)] = scores
        reused, sequence.reused_scores = sequence.reused_scores, []
        return reused + computed
