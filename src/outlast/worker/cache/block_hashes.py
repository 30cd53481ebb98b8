"""The hashes by which a sequence's full KV blocks are found in the prefix cache."""

import hashlib
from array import array
from collections.abc import Iterable

import numpy as np

from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.sequence_params import Tile

STATE_GROUP = 255  # the cache group number in the hashes of recurrent states


def group_of(block_hash: bytes) -> int:
    return block_hash[-1]


class BlockHashes:
    """A SHA-256 chain over a salt and every token and image up to a block's end. `token_ids` may grow in place."""

    def __init__(self, token_ids: "array[int]", tiles: Iterable[Tile], salt: bytes) -> None:
        self._token_ids = token_ids
        self._tiles = [
            (tile.start, tile.end, tile.digest + repr((tile.scales, tile.offsets)).encode()) for tile in tiles
        ]
        self._chain = [hashlib.sha256(salt).digest()]
        self._by_group: dict[int, list[bytes]] = {}

    def at(self, group: int, index: int) -> bytes:
        while len(self._chain) <= index + 1:
            start = (len(self._chain) - 1) * BLOCK_TOKENS
            state = hashlib.sha256(self._chain[-1] + self._token_ids[start : start + BLOCK_TOKENS].tobytes())
            for tile_start, tile_end, digest in self._tiles:
                if tile_start < start + BLOCK_TOKENS and start < tile_end:
                    state.update(digest + tile_start.to_bytes(8))
            self._chain.append(state.digest())
        return self._chain[index + 1][:-1] + group.to_bytes(1)

    def first(self, group: int, count: int) -> list[bytes]:
        hashes = self._by_group.setdefault(group, [])
        hashes += (self.at(group, index) for index in range(len(hashes), count))
        return hashes[:count]

    def inherit(self, other: "BlockHashes") -> None:
        """Copies the hashes of the common prefix, so that a beam or a choice hashes only its own blocks."""
        if other._chain[0] != self._chain[0] or other._tiles != self._tiles:
            return
        length = min(len(self._token_ids), (len(other._chain) - 1) * BLOCK_TOKENS)
        differences = np.flatnonzero(np.not_equal(self._token_ids[:length], other._token_ids[:length]))
        blocks = int(differences[0] if differences.size else length) // BLOCK_TOKENS
        self._chain = other._chain[: blocks + 1]
        self._by_group = {group: hashes[:blocks] for group, hashes in other._by_group.items()}
