"""What of a model one process holds on its backend: all of it, one rank's shard, or all but some experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast import _native
from outlast.backends.cpu.backend import best_instruction_set
from outlast.backends.protocol import Backend
from outlast.backends.rounding import Int4Reader
from outlast.backends.weights import Weight, WeightReader
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.loading.dummy import reader_of
from outlast.models.loading.int4 import int4_roundings
from outlast.models.loading.tensor_files import TensorReader
from outlast.worker.loading import sizing
from outlast.worker.loading.offloading import Offload, choose_offload


class Share(NamedTuple):
    model: Decoder
    reader: WeightReader
    weights: list[Weight]  # those for the backend
    offload: Offload

    def sizes(self, config: WorkerConfig, backend: Backend[Any]) -> sizing.Sizes:
        config = replace(config, memory_bytes=config.memory_bytes - self.offload.host_bytes)
        return sizing.sizes_of(self.model, config, backend, self.reader, self.weights)


def share_of(
    whole: Decoder,
    config: WorkerConfig,
    backend: Backend[Any],
    progress: ProgressPage,
    on_loaded: Callable[[float], None] = lambda share: None,
    tensors: TensorReader | None = None,
) -> Share:
    model = whole
    if config.ranks > 1:
        from outlast.models.sharding.model import shard  # which would delay every other worker's start

        model = shard(whole, config.rank, config.ranks, reader_of(config.model, whole, on_loaded).segments)
    reader = create_reader(config, whole, progress, on_loaded, tensors, model)
    offload = choose_offload(model, config, backend, reader, progress)
    return Share(model, reader, offload.staying(model), offload)


def create_reader(
    config: WorkerConfig,
    whole: Decoder,
    progress: ProgressPage,
    on_loaded: Callable[[float], None],
    tensors: TensorReader | None = None,
    own: Decoder | None = None,
) -> WeightReader:
    """Reads the weights of `own`, which is the whole model or a rank's shard of it."""
    model = own or whole

    def open_reader(on_progress: Callable[[float], None]) -> WeightReader:
        if model is whole:
            return reader_of(config.model, whole, on_progress, tensors)
        from outlast.models.sharding.reader import ShardReader

        return ShardReader(
            reader_of(config.model, whole, lambda share: progress.advance(), tensors), model, on_progress
        )

    if config.quantization != "int4":
        return open_reader(on_loaded)
    device = _native.Device(config.instruction_set or best_instruction_set(), config.threads, progress.counter)
    return Int4Reader(
        open_reader(on_loaded), open_reader(lambda share: progress.advance()), int4_roundings(model), device
    )
