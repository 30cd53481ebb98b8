"""Tracks what sequences need before admission: a loaded LoRA adapter, a compiled grammar and encoded images."""

from collections.abc import Iterable

from outlast.common.ipc.sequence_params import Tile
from outlast.common.ipc.worker_config import Adapter
from outlast.worker.plan import CompileGrammar, EncodeImage, LoadAdapter, Task
from outlast.worker.sequence import Sequence


class Prerequisites:
    def __init__(self, max_adapters: int) -> None:
        self._slots: dict[Adapter, int] = {}  # the loaded adapters, least recently used first
        self._all_slots = range(1, max_adapters + 1)

    def lacks_adapter(self, sequence: Sequence) -> bool:
        return sequence.params.adapter is not None and sequence.params.adapter not in self._slots

    def are_met(self, sequence: Sequence, start: int) -> bool:
        """Whether the sequence can be computed from position `start` on."""
        return not (sequence.lacks_grammar or self.lacks_adapter(sequence) or _unencoded(sequence, start))

    def on_admitted(self, sequence: Sequence) -> None:
        if adapter := sequence.params.adapter:
            sequence.adapter_slot = self._slots[adapter] = self._slots.pop(adapter)

    def on_done(self, task: Task, sequence: Sequence) -> None:
        if isinstance(task, LoadAdapter):
            self._slots[task.adapter] = task.slot
        elif isinstance(task, EncodeImage):
            sequence.encoded_tiles.add(task.tile.start)
        else:
            sequence.lacks_grammar = False

    def tasks(self, upcoming: Iterable[tuple[Sequence, int]], running: list[Sequence]) -> list[Task]:
        """The work for the sequences that are next in line, each given with the end of its cached prefix."""
        tasks: list[Task] = []
        wanted = {sequence.params.adapter for sequence in running}
        free = [slot for slot in self._all_slots if slot not in self._slots.values()]
        for sequence, start in upcoming:
            params = sequence.params
            if params.grammar and sequence.lacks_grammar:
                tasks.append(CompileGrammar(sequence.id, params.grammar, sequence.share.tenant))
            tiles = _unencoded(sequence, start)
            tasks += (EncodeImage(sequence.id, tile, params.cache_salt, sequence.queue_key) for tile in tiles)
            is_missing = self.lacks_adapter(sequence) and params.adapter not in wanted
            if params.adapter and is_missing and (slot := free.pop(0) if free else self._evict(wanted)):
                tasks.append(LoadAdapter(sequence.id, params.adapter, slot))
            wanted.add(params.adapter)
        return tasks

    def _evict(self, wanted: set[Adapter | None]) -> int | None:
        return next((self._slots.pop(adapter) for adapter in self._slots if adapter not in wanted), None)


def _unencoded(sequence: Sequence, start: int) -> list[Tile]:
    return [tile for tile in sequence.params.tiles if tile.end > start and tile.start not in sequence.encoded_tiles]
