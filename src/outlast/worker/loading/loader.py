"""Loads one model onto a backend, reusing the packed weights and KV cache of earlier workers."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from msgspec.structs import replace

from outlast.backends.cpu.backend import CpuBackend
from outlast.backends.cpu.weight_file import packed_identity
from outlast.backends.protocol import Backend, CacheMemory
from outlast.common import environment
from outlast.common.errors import InvalidInputError
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import Sampling, SequenceParams
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.loading.dummy import DummyWeights
from outlast.models.loading.tensor_files import TensorReader
from outlast.models.registry import describe
from outlast.models.traced import TracedDecoder
from outlast.worker.cache.block_hashes import STATE_GROUP
from outlast.worker.cache.block_index import BlockIndex
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.disk_tier import DiskTier
from outlast.worker.cache.kv_cache import KvCache
from outlast.worker.cache.states import States
from outlast.worker.disk.block_files import GroupMemory
from outlast.worker.disk.block_reader import BlockReader
from outlast.worker.disk.caches import DiskCaches
from outlast.worker.execution.pooling_runner import PoolingRunner
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.loading import sizing
from outlast.worker.loading.identity import check_weights, config_digest_of, joined_identity
from outlast.worker.loading.offloading import Offload, load_offloaded
from outlast.worker.loading.share import create_reader, share_of

if TYPE_CHECKING:
    from outlast.backends.cuda.backend import CudaBackend
    from outlast.backends.torch.backend import TorchBackend
    from outlast.worker.group.ranks import Rank


class Loaded(NamedTuple):
    model: Decoder
    runner: ModelRunner[Any]
    cache: KvCache
    sizes: sizing.Sizes
    identity: bytes
    verdict: Verdict
    is_from_disk: bool  # its packed weights are
    offload: Offload


def load_model(
    config: WorkerConfig,
    progress: ProgressPage,
    fds: tuple[int, ...],
    on_loaded: Callable[[float], None],
    taken_bytes: int = 0,
    disk: DiskCaches | None = None,
    *,
    is_draft: bool = False,
    rank: "Rank | None" = None,
) -> Loaded:
    """`fds` are the memory files for the weights and the cache. Another model has `taken_bytes` of the memory.

    With a `rank`, it loads that rank's shard, and on a follower it never returns.
    """
    model = whole = describe(config.model)[1]
    backend = create_backend(config, progress, *fds)
    config = set_aside(taken_bytes, config, backend)
    config_digest, is_from_disk, offload = config_digest_of(config, model, backend.description), False, Offload()
    if isinstance(model, TracedDecoder):
        from outlast.fallback.loading import load

        sizes = (size := functools.partial(traced_sizes, model, config, backend))()
        model, weights_digest = load(config, model, backend, progress, on_loaded)
        identity = config_digest + weights_digest
    else:
        tensors = functools.partial(TensorReader, config.weight_files, config_digest)
        model, checkpoint, weights, offload = share = share_of(whole, config, backend, progress, on_loaded, tensors())
        sizes = (size := functools.partial(share.sizes, config, backend))()
        pack = functools.partial(backend.load_weights, weights, checkpoint)
        if disk:
            is_from_disk = disk.load_weights(config, config_digest, (fds[0], sizes.weight_bytes), pack, on_loaded)
        else:
            pack()
        identity = _kept_identity(config, backend, fds[0]) or checkpoint.identity()
        if offload.layers:  # with a reader of their own, since either part may outlive a worker without the other
            on_device = 1 - offload.parameters / sum(weight.size for weight in model.weights())
            reader = create_reader(config, model, progress, lambda done: on_loaded(on_device + done), tensors())
            load_offloaded(offload, model, config, backend, reader, (progress, fds[0]))
            identity = joined_identity([identity, packed_identity(fds[0])])
    if rank:
        rank.attach(cast("TorchBackend", backend))
    else:
        check_weights(config, identity)
    verdict, layout = Verdict(), model.cache_layout
    if config.backend == "cuda":
        from outlast.worker.gpu.self_check import inherited_sizes, self_check

        verdict = self_check(on_gpu := cast("CudaBackend", backend), model, replace(config, cpu_layers=offload.layers))
        sizes = inherited_sizes(on_gpu, size())  # now by the measured step
    if rank:
        identity, verdict, sizes = rank.agree_on(identity, verdict, sizes)
        if config.backend == "cuda":  # ranks that round differently may choose different experts
            cast("CudaBackend", backend).parts.failed |= verdict.failed
        check_weights(config, identity)
    probe_blocks = range(sizes.blocks, sizes.blocks + len(layout.groups))
    memory = backend.allocate_cache(layout.groups, probe_blocks.stop) if layout.groups else None
    slots = backend.allocate_states(layout.state, layout.state_layers, sizes.state_slots) if layout.state else None
    blocks, snapshots = _index(sizes.blocks, memory), _index(sizes.state_slots, slots)
    runner = (PoolingRunner if model.pooler else ModelRunner)(backend, model, config, progress)
    if rank:
        rank.start(runner, whole, model)
    _probe(runner, probe_blocks)
    tier = None
    if disk and blocks and not (is_draft or model.pooler):
        used_bytes = (backend.cache_block_bytes([group]) for group in layout.groups)
        groups = {number: GroupMemory(blocks, size) for number, size in enumerate(used_bytes)}
        groups |= {STATE_GROUP: GroupMemory(snapshots, snapshots.block_bytes)} if snapshots else {}
        tier = DiskTier(files := disk.open_blocks(config, identity, groups))
        runner.block_reader = BlockReader(files, config.threads, cast(CpuBackend, backend).place_blocks)
    states = States(BlockPool(sizes.state_slots, snapshots), disk=tier) if layout.state else None
    cache = KvCache(BlockPool(sizes.blocks, blocks, sizes.max_idle_blocks), sizes.geometry, states, tier)
    return Loaded(model, runner, cache, sizes, identity, verdict, is_from_disk, offload)


def _kept_identity(config: WorkerConfig, backend: Backend[Any], weights_fd: int) -> bytes:
    """The identity of weights that outlive the worker, and so may not have been read by this one."""
    if config.backend == "cuda":
        return cast("CudaBackend", backend).kept_identity
    return packed_identity(weights_fd) if config.backend == "native" else b""


def set_aside(taken_bytes: int, config: WorkerConfig, backend: Backend[Any]) -> WorkerConfig:
    """Lowers the memory that a model may use: on a GPU in the backend's traits, and otherwise in the config."""
    if gpu_bytes := backend.traits.gpu_memory_bytes:
        backend.traits = backend.traits._replace(gpu_memory_bytes=max(gpu_bytes - taken_bytes, 0))
        return config
    return replace(config, memory_bytes=max(config.memory_bytes - taken_bytes, 0))


def traced_sizes(model: Decoder, config: WorkerConfig, backend: Backend[Any]) -> sizing.Sizes:
    """Sizes a model that runs on transformers' code, where all weights are floats whatever the checkpoint's layout."""
    try:
        return sizing.sizes_of(
            model, config, backend, DummyWeights(config.model, model, lambda _: None, TensorReader())
        )
    except sizing.ShortOfMemoryError as error:
        if error.parameter != "model":
            raise
        advice = (
            "On transformers' model code nothing is quantized, but dtype='bfloat16' takes half of float32's memory."
        )
        raise sizing.ShortOfMemoryError(error.shortage, f"{error.advice} {advice}") from None


def create_backend(config: WorkerConfig, progress: ProgressPage, weights_fd: int, cache_fd: int) -> Backend[Any]:
    if config.backend == "native":
        return CpuBackend(
            instruction_set=config.instruction_set,
            threads=config.threads,
            quantization=config.quantization,
            progress=progress,
            weights_fd=weights_fd,
            cache_fd=cache_fd,
            cache_bits=config.cache_bits,
        )
    if importlib.util.find_spec("torch") is None:
        raise InvalidInputError("The torch backend needs PyTorch. Install Outlast's `torch` extra.", "backend")
    if config.backend == "cuda":
        from outlast.backends.cuda.backend import CudaBackend
        from outlast.backends.cuda.gpu import Gpu

        return CudaBackend(
            Gpu("cpu" if environment.flag("TRITON_INTERPRET") else "cuda"),
            dtype=config.dtype,
            threads=config.threads,
            progress=progress,
            quantization=config.quantization,
            memory_share=config.gpu_share,
            graphs=config.uses_graphs,
            cache_bits=config.cache_bits,
            verdict=config.verdict,
            shelves=config.shelves,
        )
    if config.cpu_layers or config.offload_bytes:  # PyTorch's idle threads would spin on the experts' cores
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from outlast.backends.torch.backend import TorchBackend

    return TorchBackend(dtype=config.dtype, threads=config.threads, progress=progress, cache_bits=config.cache_bits)


def _index(blocks: int, memory: CacheMemory | None) -> BlockIndex | None:
    return BlockIndex(CacheMemory(memory.blocks[:blocks], memory.records[:blocks])) if memory else None


def _probe(runner: ModelRunner[Any], blocks: range) -> None:
    """Generates one token, or pools one, as a health check, in KV blocks reserved for the purpose.

    A worker that passes is known to work, so the supervisor can blame a later crash on a request.
    """
    params = SequenceParams(prompt_length=1, max_length=2, sampling=Sampling(temperature=1, top_p=0.9), logprobs=1)
    if runner.prefill([0], params, [range(block, block + 1) for block in blocks]).error:
        raise InvalidInputError("The model's output is NaN or infinite: its weights are damaged.", "model")
