"""Loads adapters, compiles grammars and runs the vision tower, for the sequence that is next to be admitted."""

from collections import OrderedDict, defaultdict
from collections.abc import Generator
from typing import Any

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Backend
from outlast.common.errors import InvalidInputError
from outlast.common.lru import Lru
from outlast.common.progress import ProgressPage
from outlast.common.rules import Tile
from outlast.common.worker_config import Adapter, WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.lora import AdapterFiles
from outlast.worker.grammars import Compiler
from outlast.worker.sequence import Sequence

FEATURE_CACHE_BYTES = 64 << 20


class BackendSupplies:
    def __init__(
        self, backend: Backend[Any], model: Decoder, config: WorkerConfig, progress: ProgressPage, compiler: Compiler
    ) -> None:
        self._backend, self._model, self._progress, self._compiler = backend, model, progress, compiler
        self._max_adapters = config.max_adapters
        self._slots: OrderedDict[Adapter, int] = OrderedDict()  # the least recently admitted first
        self._fitting: set[bytes] = set()  # the stamps of those that were trained over this model's embeddings
        # A cached prefix ends with a whole block, so a later turn may still need a picture's last features.
        self._features: Lru[Floats] = Lru(FEATURE_CACHE_BYTES)
        # Between two steps, the tower may take about as long as a full step does, for each turn of the waiting line.
        self._tower_budget = config.max_step_tokens * sum(matrix.size for matrix in model.active_matrices())
        self._tower_spent: defaultdict[object, float] = defaultdict(float)

    def begin_step(self) -> None:
        self._tower_spent.clear()

    def are_needed(self, sequence: Sequence) -> bool:
        return bool(sequence.rules.tiles or sequence.rules.adapter or sequence.rules.grammar)

    def gather(self, sequence: Sequence, start: int, running: list[Sequence]) -> bool:
        if sequence.rules.grammar and not sequence.matcher:
            sequence.matcher = self._compiler.matcher(sequence.rules.grammar, sequence.rules.prompt_length)
            if not sequence.matcher:
                return False
        tiles = sequence.tiles_within(start, len(sequence.token_ids))
        if not all(tile.start in sequence.features or self._make_features(sequence, tile) for tile in tiles):
            return False
        adapter = sequence.rules.adapter
        return adapter is None or self._take_slot(sequence, adapter, running)

    def _take_slot(self, sequence: Sequence, adapter: Adapter, running: list[Sequence]) -> bool:
        if adapter not in self._slots:
            in_use = {other.rules.adapter for other in running}
            idle = next((loaded for loaded in self._slots if loaded not in in_use), None)
            is_full = len(self._slots) == self._max_adapters
            if is_full and idle is None:
                return False
            self._progress.note([(sequence.id, 0, 1)])
            files = AdapterFiles(adapter, self._model)
            if adapter.stamp not in self._fitting:
                files.check_base(self._backend.tower_ops())
                self._fitting.add(adapter.stamp)
            terms = files.read()
            self._slots[adapter] = self._slots.pop(idle) if is_full and idle else len(self._slots) + 1
            self._backend.load_adapter(self._slots[adapter], terms)
        self._slots.move_to_end(adapter)
        sequence.adapter_slot = self._slots[adapter]
        return True

    def _make_features(self, sequence: Sequence, tile: Tile) -> bool:
        key = sequence.rules.cache_salt, tile.digest
        while (features := self._features.get(key)) is None:
            if self._tower_spent[sequence.turn] >= self._tower_budget:
                return False
            self._progress.note([(sequence.id, tile.start, tile.end)])
            run = sequence.tower_runs.setdefault(tile.start, self._run_tower(tile))
            try:
                self._tower_spent[sequence.turn] += next(run)
            except StopIteration as finished:
                self._features.put(key, finished.value, finished.value.nbytes)
        sequence.tower_runs.pop(tile.start, None)
        sequence.features[tile.start] = features
        return True

    def _run_tower(self, tile: Tile) -> Generator[float, None, Floats]:
        assert self._model.tower
        scales, offsets = (np.array(each, np.float32)[:, None, None] for each in (tile.scales, tile.offsets))
        ops, pixels = self._backend.tower_ops(), np.frombuffer(tile.pixels, np.uint8).reshape(tile.shape)
        features = ops.values((yield from self._model.tower(ops, pixels * scales + offsets)))
        expected = tile.end - tile.start, self._model.tower_depth * self._model.embedding.inputs
        if features.shape != expected:
            raise InvalidInputError(f"The family's tower gave features of shape {features.shape}, not {expected}.")
        return features
