"""Divides a cluster among the replicas."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from outlast.api.args import EngineArgs
from outlast.api.resolving import large_models, placement, settings
from outlast.api.resolving.state import without_state
from outlast.cluster.connection import connect
from outlast.cluster.options import ClusterOptions
from outlast.common import machine
from outlast.common.environment import keep_torch_out
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.engine.core import Engine
from outlast.frontend.hub.repository import commit_of
from outlast.frontend.settings import Settings

_PATHS = ("model", "tokenizer", "download_dir", "generation_config", "allowed_local_media_path")
_DRAFT_PATHS = ("draft_model", "speculative_model", "spec_model")
_CORES_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Plan:
    replicas: int
    cores: int  # per replica
    backend: placement.BackendName
    args: EngineArgs

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.cores, "num_gpus": _gpus_each(self.args, self.backend)}

    def pinned_to(self, resolved: Settings) -> "Plan":
        """Pins the model's revision, so that a replica that starts later still loads the same commit."""
        revision = commit_of(resolved.files.folder) or self.args.revision
        return dataclasses.replace(self, args=dataclasses.replace(self.args, revision=revision))

    def start_engine(self) -> Engine:
        """Starts a replica's engine with a fixed share of its machine's memory, since others may be starting too."""
        import ray

        keep_torch_out()
        here = ray.get_runtime_context().get_node_id()
        node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        gpus = _gpus_each(self.args, self.backend)
        capacity = int(node.get("GPU", 1) // gpus if gpus else node["CPU"] // self.cores)
        neighbours = min(self.replicas, capacity)
        share = int(node["memory"] + node["object_store_memory"]) // max(neighbours, 1)
        threads = self.args.num_threads or min(self.cores, machine.usable_cores())
        resolved = settings.resolve(dataclasses.replace(self.args, num_threads=threads))
        worker = replace(
            resolved.worker, memory_bytes=min(resolved.worker.memory_bytes, share // resolved.worker.ranks)
        )
        return Engine(dataclasses.replace(resolved, worker=worker))


def _gpus_each(args: EngineArgs, backend: placement.BackendName) -> int:
    return large_models.asked_ranks(args) if backend == "cuda" else 0


def cores_each(replicas: int, slots: list[tuple[int, int]]) -> int:
    """Returns the most cores per replica with which all fit, or 0. A slot is a machine's (cores, max replicas)."""
    sizes = range(max((cores for cores, _ in slots), default=0), 0, -1)
    return next((size for size in sizes if sum(min(cores // size, most) for cores, most in slots) >= replicas), 0)


@contextlib.contextmanager
def planned(options: ClusterOptions, args: EngineArgs) -> Iterator[Plan]:
    """Connects to the cluster for the duration of the block, and yields the replicas' plan."""
    replicas = options.replicas or 1
    local_cpus = max(machine.usable_cores(), replicas * (args.num_threads or 1))
    with connect(options.ray_address, local_cpus):
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        backend = _backend(args, has_gpus=bool(gpus), is_local=not options.ray_address)
        on_gpu, each = backend == "cuda", _gpus_each(args, backend)
        slots = [(int(node.get("CPU", 0)), int(node.get("GPU", 0)) // each if on_gpu else replicas) for node in nodes]
        cores = cores_each(replicas, slots)
        if cores < (args.num_threads or 1):
            and_gpus = f" and {each} GPUs of one machine" if each > 1 else " and a GPU" * each
            raise InvalidInputError(
                f"{replicas} replicas need {args.num_threads or 1} cores{and_gpus} each, and the cluster "
                f"has {sum(cores for cores, _ in slots)} cores and {gpus} GPUs on {len(nodes)} machines.",
                "replicas",
            )
        cores = args.num_threads or (min(cores, each * _CORES_BESIDE_A_GPU) if on_gpu else cores)
        if (free := ray.available_resources().get("CPU", 0)) < replicas * cores:
            message = "The replicas need %d cores and %d are free, so they may wait. --num-threads gives each fewer."
            logger.warning(message, replicas * cores, free)
        yield Plan(replicas, cores, backend, _for_replicas(args, on_gpu=on_gpu))


def _backend(args: EngineArgs, *, has_gpus: bool, is_local: bool) -> placement.BackendName:
    if is_local:
        return placement.choose_backend(args)
    may_use_gpu = args.device in (None, "auto") and args.backend != "native" and not args.instruction_set
    if str(args.device).startswith("cuda") or (has_gpus and may_use_gpu):
        return "cuda"
    return placement.choose_backend(dataclasses.replace(args, device="cpu" if may_use_gpu else args.device))


def _for_replicas(args: EngineArgs, *, on_gpu: bool) -> EngineArgs:
    """Adapts the arguments for replicas: paths become absolute, and the model keeps its served name."""
    args = dataclasses.replace(
        without_state(args),
        served_model_name=args.served_model_name or args.model,
        device="cuda" if on_gpu else "cpu",
        disable_log_stats=True,
    )
    for name in _PATHS + _DRAFT_PATHS:
        setattr(args, name, _absolute(getattr(args, name)))
    if isinstance(drafting := args.speculative_config, dict):
        args.speculative_config = drafting | {"model": _absolute(drafting.get("model"))}
    return args


def _absolute(name: Any) -> Any:
    """Leaves alone what is no path on this machine. A folder of GGUF files may have a tag after it."""
    if isinstance(name, str | os.PathLike) and (os.path.exists(name) or os.path.isdir(str(name).rpartition(":")[0])):
        return os.path.abspath(name)
    return name
