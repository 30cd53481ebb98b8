"""Chooses the layers whose routed experts run on the CPU, and loads them into the weights' memory file."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from outlast.backends.cpu.backend import CpuBackend
from outlast.backends.protocol import Backend, Experts
from outlast.backends.weights import Matrix, Vector, Weight, WeightReader
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.logs import gib
from outlast.models.decoder import Decoder, parts_of
from outlast.worker.execution.forward import step_rows
from outlast.worker.loading import sizing

if TYPE_CHECKING:
    from outlast.backends.torch.backend import TorchBackend


class Offload(NamedTuple):
    """The routed experts of the first `layers` layers, as llama.cpp counts them."""

    layers: int = 0
    experts: tuple[Experts, ...] = ()
    host_bytes: int = 0

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in _weights_of(self.experts))

    def staying(self, model: Decoder) -> list[Weight]:
        moved = set(_weights_of(self.experts))
        return [weight for weight in model.weights() if weight not in moved]

    def describe(self, model: Decoder, config: WorkerConfig) -> str:
        if not self.layers:
            return ""
        moved = f"the experts of {self.layers} of {len(model.layers)} layers run on the CPU, in {gib(self.host_bytes)}"
        return moved + ", so there are no CUDA graphs" * (config.backend == "cuda")


def _weights_of(experts: object) -> list[Weight]:
    return [part for part in parts_of(experts) if isinstance(part, Matrix | Vector)]


def _host(config: WorkerConfig, progress: ProgressPage, weights_fd: int = -1) -> CpuBackend:
    return CpuBackend(
        instruction_set=None,
        threads=config.threads,
        quantization=config.quantization,
        progress=progress,
        weights_fd=weights_fd,
        cache_fd=-1,
    )


def choose_offload(
    model: Decoder, config: WorkerConfig, backend: Backend[Any], reader: WeightReader, progress: ProgressPage
) -> Offload:
    """Unless the config says how much, nothing moves if the model fits, and otherwise as little as makes it useful."""
    if config.backend == "native" or config.cpu_layers == 0:
        return Offload()
    by_layer = [[part for part in parts_of(layer.mlp) if isinstance(part, Experts)] for layer in model.layers]
    if (layers := config.cpu_layers) is None:
        wanted = config.offload_bytes or sizing.gpu_shortfall(model, config, backend, reader)
        freed = itertools.accumulate((backend.weight_bytes(_weights_of(each), reader) for each in by_layer), initial=0)
        layers = next((count for count, size in enumerate(freed) if size >= wanted), len(by_layer))
    if not (experts := tuple(itertools.chain(*by_layer[:layers]))):
        return Offload()
    host_bytes = _host(config, progress).weight_bytes(_weights_of(experts), reader)
    offload = Offload(min(layers, len(by_layer)), experts, host_bytes)
    if host_bytes > config.memory_bytes:
        raise sizing.ShortOfMemoryError(
            f"The model needs {gib(host_bytes)} of host memory for the experts of {offload.layers} layers, and "
            f"{gib(config.memory_bytes)} is available",
            "free some memory, or use quantization='int4', a 4-bit checkpoint or a smaller model.",
        )
    return offload


def load_offloaded(
    offload: Offload,
    model: Decoder,
    config: WorkerConfig,
    backend: Backend[Any],
    reader: WeightReader,
    memory: tuple[ProgressPage, int],
) -> None:
    """`memory` has the weights' memory file. If an earlier worker has filled it, the checkpoint is not read."""
    import torch

    from outlast.backends.torch.offloading_ops import OffloadingOps

    if config.backend == "cuda":  # PyTorch's threads would only copy, and then spin on the experts' cores
        torch.set_num_threads(1)
    host, progress = _host(config, *memory), memory[0]
    may_spin, progress.may_spin = progress.may_spin, False  # allocating the file's pages shows only as CPU time
    host.load_weights(_weights_of(offload.experts), reader)
    progress.may_spin = may_spin
    experts = host.record_experts(offload.experts, step_rows(model, config))
    cast("TorchBackend", backend).extend_ops(lambda ops: OffloadingOps(ops, experts))
