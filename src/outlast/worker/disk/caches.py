"""A worker's caches on disk, and the threads that write them."""

import threading
import time
from collections.abc import Callable, Mapping

import xxhash

from outlast.backends.cpu.weight_file import packed_identity
from outlast.common.disk_cache import SWEEP_INTERVAL_S, DiskCache
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.worker.disk import keys
from outlast.worker.disk.block_files import BlockFiles, GroupMemory
from outlast.worker.disk.weights import WeightPieces

_WRITE_INTERVAL_S = 1.0


class DiskCaches:
    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._weights: list[WeightPieces] = []
        self._unsaved: list[WeightPieces] = []
        self._blocks: BlockFiles | None = None
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._save_weights, self._keep_up)]
        self._is_ending = threading.Event()

    def load_weights(
        self,
        config: WorkerConfig,
        config_digest: bytes,
        memory_file: tuple[int, int],
        load: Callable[[], None],
        on_loaded: Callable[[float], None],
    ) -> bool:
        """Calls `load`, after filling its memory file (a descriptor and a size) from disk if it can. Returns if so."""
        if not (files_key := keys.checkpoint_key(config)):
            load()
            return False
        pieces = WeightPieces(self._cache, config_digest + keys.reading_key(config) + files_key, *memory_file)
        is_inherited = any(packed_identity(memory_file[0]))  # and so perhaps not from these files
        is_restored = not is_inherited and pieces.restore(config.threads, on_loaded)
        load()
        self._weights.append(pieces)
        if not (is_inherited or is_restored) and keys.checkpoint_key(config) == files_key:
            self._unsaved.append(pieces)
        return is_restored

    def open_blocks(self, config: WorkerConfig, identity: bytes, groups: Mapping[int, GroupMemory]) -> BlockFiles:
        self._blocks = BlockFiles(self._cache, xxhash.xxh3_64_digest(identity + keys.reading_key(config)), groups)
        self._blocks.scan()
        return self._blocks

    def start_writing(self) -> None:
        for thread in self._threads:
            thread.start()

    def finish_writing(self) -> None:
        self._is_ending.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _save_weights(self) -> None:
        for pieces in self._unsaved:
            pieces.save()

    def _keep_up(self) -> None:
        scan_at, is_last = time.monotonic() + SWEEP_INTERVAL_S, False
        while not is_last:
            is_last = self._is_ending.wait(_WRITE_INTERVAL_S)
            is_scan_due = time.monotonic() > scan_at
            if is_scan_due or (self._blocks and self._blocks.has_work):
                for pieces in self._weights:
                    pieces.touch()
            if self._blocks:
                self._blocks.write_offered()
            if is_scan_due:
                scan_at = time.monotonic() + SWEEP_INTERVAL_S
                if self._blocks:
                    self._blocks.scan()  # which forgets the files that have been evicted
