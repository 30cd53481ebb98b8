"""Reads the options for a model that is larger than one GPU: tensor parallelism, and experts on the CPU."""

from typing import NamedTuple

from msgspec.structs import replace

from outlast.api.args import EngineArgs
from outlast.api.resolving import placement
from outlast.common import checks, environment, machine
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.logs import warn_ignored, warn_once
from outlast.models.decoder import Decoder
from outlast.models.loading.dummy import reader_of
from outlast.models.sharding.model import MAX_RANKS, shard


class Spread(NamedTuple):
    ranks: int = 1
    cpu_layers: int | None = None
    offload_bytes: int = 0


def asked_ranks(args: EngineArgs) -> int:
    return checks.integer("tensor_parallel_size", args.tensor_parallel_size or 1, 1, MAX_RANKS)


def read_options(args: EngineArgs, backend: placement.BackendName, *, is_local: bool) -> Spread:
    layers = None if args.n_cpu_moe is None else checks.integer("n_cpu_moe", args.n_cpu_moe, 0)
    offload_bytes = int(checks.number("cpu_offload_gb", args.cpu_offload_gb or 0, 0, 1 << 30) * 2**30)
    spread = Spread(asked_ranks(args), layers, offload_bytes)
    if backend == "native":
        if spread.ranks > 1:
            warn_once("tensor_parallel_size is ignored: the native backend's threads already use every core.")
        for name in _offloading(spread):
            warn_once(f"{name} is ignored: on the native backend the whole model is on the CPU.")
        return Spread()
    if layers is not None and offload_bytes:
        raise InvalidInputError("n_cpu_moe and cpu_offload_gb both say what moves to the CPU: set one.", "n_cpu_moe")
    if spread.ranks > 1 and backend == "torch" and (not machine.HAS_TENSOR_PARALLELISM or _offloading(spread)):
        why = "beside experts on the CPU's kernels" if _offloading(spread) else "outside Linux"
        warn_once(f"tensor_parallel_size is ignored: Outlast has no tensor parallelism {why}.")
        return spread._replace(ranks=1)  # a CPU holds the model without it
    if spread.ranks > 1:
        for name in _offloading(spread):
            checks.unsupported(f"{name} with tensor_parallel_size", "way to split the experts that are on the CPU")
        if not machine.HAS_TENSOR_PARALLELISM:
            checks.unsupported(f"tensor_parallel_size={spread.ranks}", "tensor parallelism outside Linux")
        if is_local and backend == "cuda" and not environment.flag("TRITON_INTERPRET"):
            _check_gpus(spread.ranks)
    return spread


def _offloading(spread: Spread) -> list[str]:
    return ["n_cpu_moe"] * bool(spread.cpu_layers) + ["cpu_offload_gb"] * bool(spread.offload_bytes)


def _check_gpus(ranks: int) -> None:
    if isinstance(gpu := placement.find_gpu(), placement.Gpu) and gpu.visible < ranks:
        message = f"tensor_parallel_size={ranks} needs a GPU for each rank, and the driver shows {gpu.visible}."
        raise InvalidInputError(message, "tensor_parallel_size")


def for_model(spread: Spread, model: Decoder, args: EngineArgs, *, is_traced: bool, on_gpu: bool) -> Spread:
    """Accounts for what this model cannot use. A CPU needs neither option to hold a model, so it goes on without."""
    unusable = {}
    if is_traced and spread.ranks > 1:
        unusable["tensor_parallel_size"] = "tensor parallelism on transformers' model code"
    if is_traced or not model.experts():
        missing = "offloading on transformers' model code" if is_traced else "offloading for a model without experts"
        unusable |= dict.fromkeys(_offloading(spread), missing)
        spread = Spread(1 if is_traced else spread.ranks, cpu_layers=0)
    for name, missing in unusable.items():
        if on_gpu:
            checks.unsupported(f"{name}={getattr(args, name)}", missing)
        warn_once(f"{name} is ignored: Outlast has no {missing}.")
    if spread.ranks > 1 and model.predictor:
        warn_ignored("The multi-token prediction layer, with tensor parallelism,")
    return spread


def apply(spread: Spread, config: WorkerConfig, model: Decoder) -> WorkerConfig:
    """A group's config holds each rank's threads and memory. Refuses a size that does not divide the model."""
    if (ranks := spread.ranks) == 1:
        return replace(config, cpu_layers=spread.cpu_layers, offload_bytes=spread.offload_bytes)
    shard(model, 0, ranks, reader_of(config.model, model, lambda share: None).segments)
    if on_gpu := config.backend == "cuda":
        warn_once("With tensor parallelism, steps run without CUDA graphs, and a restart loads the checkpoint again.")
    return replace(
        config,
        ranks=ranks,
        cpu_layers=0,
        threads=max(config.threads // ranks, 1),
        memory_bytes=config.memory_bytes // ranks,
        cache_bytes=config.cache_bytes if on_gpu or not config.cache_bytes else config.cache_bytes // ranks,
        uses_graphs=False,
    )
