"""A sequence as the worker knows it. All of this can be rebuilt from one `Add` message."""

import hashlib
from array import array

from outlast.common.messages import BLOCK_TOKENS, Add


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Sequence:
    def __init__(self, add: Add) -> None:
        self.id = add.sequence_id
        self.token_ids = array("i", add.token_ids)
        self.rules = add.rules
        self.scored = add.scored
        self.alone_until = min(add.alone_until, len(add.token_ids))
        self.computed = 0  # tokens whose keys and values are cached, or planned to be
        self.cached_tokens: int | None = None  # found in the prefix cache at its first admission
        self.block_tables: list[array[int]] = []  # one for each cache group, while it runs
        self._hashes = [hashlib.sha256(self.rules.cache_salt).digest()]

    @property
    def is_suspect(self) -> bool:
        return self.computed < self.alone_until

    @property
    def unscored(self) -> range:
        """The positions whose logits have yet to score the next token of the prompt."""
        return range(self.scored, 0 if self.rules.prompt_logprobs is None else self.rules.prompt_length - 1)

    @property
    def reusable_blocks(self) -> int:
        """Cached positions have no logits, so those that need them are computed again."""
        return (self.scored if self.unscored else len(self.token_ids) - 1) // BLOCK_TOKENS

    def block_hash(self, index: int) -> bytes:
        """Names a full block by the salt and by every token up to its end."""
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * BLOCK_TOKENS
            tokens = self.token_ids[start : start + BLOCK_TOKENS].tobytes()
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())
        return self._hashes[index + 1]
