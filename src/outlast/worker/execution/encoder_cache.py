"""Runs the vision encoder a layer at a time between steps, and caches recent outputs."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import LRUCache

from outlast.backends.batch import Floats
from outlast.backends.protocol import Backend
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.sequence_params import Tile
from outlast.models.decoder import Decoder
from outlast.worker.plan import EncodeImage

FEATURE_CACHE_BYTES = 64 << 20


@dataclass(slots=True)
class ImageFeatures:
    """One sequence's encoder outputs, by the start of each tile that is yet to be computed."""

    done: dict[int, Floats] = field(default_factory=dict)
    unfinished: dict[int, Generator[float, None, Floats]] = field(default_factory=dict)


class EncoderCache:
    def __init__(self, backend: Backend[Any], model: Decoder, step_tokens: int) -> None:
        self._backend, self._model = backend, model
        # A prefix cache hit ends at a block boundary, so a later chat turn may still need an image's last features.
        self._recent: LRUCache[tuple[bytes, bytes], Floats] = LRUCache(
            FEATURE_CACHE_BYTES, lambda features: features.nbytes
        )
        # In multiplications: between two steps, each prefill queue may use about one full step's compute.
        self._budget = step_tokens * sum(matrix.size for matrix in model.active_matrices())
        self._spent: defaultdict[object, float] = defaultdict(float)

    def begin_step(self) -> None:
        self._spent.clear()

    def encode(self, task: EncodeImage, features: ImageFeatures) -> bool:
        """Encodes a tile into `features`. Returns False if the step's budget runs out; the next call resumes."""
        tile, key = task.tile, (task.cache_salt, task.tile.digest)
        output = self._recent.get(key)
        while output is None:
            if self._spent[task.queue] >= self._budget:
                return False
            try:
                self._spent[task.queue] += next(features.unfinished.setdefault(tile.start, self._run(tile)))
            except StopIteration as finished:
                output = finished.value
                if output.nbytes <= FEATURE_CACHE_BYTES:
                    self._recent[key] = output
        features.unfinished.pop(tile.start, None)
        features.done[tile.start] = output
        return True

    def _run(self, tile: Tile) -> Generator[float, None, Floats]:
        assert self._model.tower
        scales, offsets = (np.array(each, np.float32)[:, None, None] for each in (tile.scales, tile.offsets))
        ops, pixels = self._backend.encoder_ops(), np.frombuffer(tile.pixels, np.uint8).reshape(tile.shape)
        output = ops.values((yield from self._model.tower(ops, pixels * scales + offsets)))
        expected = tile.end - tile.start, self._model.tower_depth * self._model.embedding.inputs
        if output.shape != expected:
            raise InvalidInputError(f"The vision encoder gave features of shape {output.shape}, not {expected}.")
        return output
