"""The CUDA `Backend`. Under TRITON_INTERPRET it runs on the CPU."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from outlast.backends.batch import Batch, Indices
from outlast.backends.cuda import matrices
from outlast.backends.cuda.checks.kernels import KernelCheck
from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.gpu import Gpu, count_only_compiling
from outlast.backends.cuda.graphs import GraphedRecording
from outlast.backends.cuda.kernels import pdl
from outlast.backends.cuda.kernels.experts import rows_for_wide_tiles
from outlast.backends.cuda.kernels.quantized import MAX_ROWS, ROW_TILES
from outlast.backends.cuda.memory import pools
from outlast.backends.cuda.memory.keeper import Keeper
from outlast.backends.cuda.memory.weights import WeightMemory
from outlast.backends.cuda.ops import PackedOps, TritonOps
from outlast.backends.cuda.plain import GpuState
from outlast.backends.cuda.sampling import sample
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.protocol import CacheMemory, Experts, Ops, Recording, Sampled, SamplingRow, Traits
from outlast.backends.torch.backend import EagerRecording, TorchBackend
from outlast.backends.torch.device import Allocate
from outlast.backends.weights import Matrix, Segment, Weight, WeightReader
from outlast.common.gpu_verdict import Part, Verdict
from outlast.common.ipc.progress import ProgressPage

_LOGIT_ROWS = 256  # so that a large decode batch reads the LM head once
# The other parts' plain paths read the batch on the host, or upload tables. So they allow neither graphs nor padding.
_REPLACEABLE_IN_GRAPHS: set[Part] = {"add_norm", "activate", "soft_cap", "quantized_matmul", "sample"}
_REPLACEABLE_IN_GRAPHS |= {"graphs", "pdl", "kept_memory"}


class CudaBackend(TorchBackend):
    _weight_memory: WeightMemory

    def __init__(
        self,
        gpu: Gpu,
        *,
        dtype: str,
        threads: int,
        progress: ProgressPage,
        quantization: str | None = None,
        memory_share: float = 1.0,
        graphs: bool = True,
        cache_bits: int = 16,
        verdict: Verdict = Verdict(),  # noqa: B008
        shelves: Sequence[tuple[int, int]] = (),
    ) -> None:
        super().__init__(dtype=dtype, threads=threads, progress=progress, device=gpu, cache_bits=cache_bits)
        self.gpu, self._packs_floats, self._graphs = gpu, bool(quantization), graphs
        self.parts = Parts(gpu, progress, verdict.failed)
        pdl.switch.is_on = self.parts.works("pdl")
        progress.may_spin = True
        self.keeper = Keeper(gpu, self.parts, shelves)
        progress.may_spin = False
        self._on_gpu = GpuState(gpu, self.parts)
        self.form_of = self._on_gpu.form_of
        self._wholes: dict[Matrix, matrices.Part] = {}
        self._kept_pools: dict[str, pools.KeptPool] = {}
        self._is_on_scratch = False
        memory_bytes = gpu.memory_bytes(memory_share, self.keeper.held_bytes)
        self.traits = Traits(_LOGIT_ROWS, overlaps=True, gpu_memory_bytes=memory_bytes, fence=gpu.fence)
        self.traits = self.traits._replace(step_bytes=verdict.step_bytes)
        self.description = f"{gpu.name} in {self._precision}, with Triton kernels"

    @property
    def may_use_graphs(self) -> bool:
        return self._graphs and self.gpu.has_graphs and self.parts.works("graphs") and self._may_pad

    @property
    def _may_pad(self) -> bool:
        """Not if other ranks or the host take part in a step."""
        return self.parts.failed.keys() <= _REPLACEABLE_IN_GRAPHS and not self._extension

    @property
    def kept_identity(self) -> bytes:
        """The identity of the model whose weights outlive the worker, or b""."""
        return self._weight_memory.identity

    def _packs(self, segment: Segment) -> bool:
        if segment.matrix.absorbed:  # it is read in both directions, which only floats allow
            return False
        return bool(segment.quantized or (self._packs_floats and not segment.matrix.is_delicate))

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int:
        segments = [each for weight in weights if isinstance(weight, Matrix) for each in reader.segments(weight)]
        saved = sum(
            each.matrix.size * self._dtype.itemsize - matrices.packed_bytes(each)
            for each in filter(self._packs, segments)
        )
        return super().weight_bytes(weights, reader) - saved

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        count_only_compiling(self._loaded.progress)
        memory = self._weight_memory = WeightMemory(self.gpu, self.keeper, weights, self.weight_bytes(weights, reader))
        self._place(weights, reader, memory.zeros)
        if not memory.identity:
            self._fill(weights, reader)
            memory.seal(reader.identity() if memory.is_kept else b"")
        if all(
            matrices.have_one_order(self._on_gpu.packed[matrix]) for matrix in self._wholes
        ):  # so experts stay alike
            self._on_gpu.packed |= {matrix: [whole] for matrix, whole in self._wholes.items()}
        self._wholes.clear()

    def check_weights(self) -> None:
        if not self._weight_memory.is_intact:
            raise RuntimeError("a kernel has overwritten the weights")

    def _place_matrix(self, matrix: Matrix, reader: WeightReader, allocate: Allocate) -> None:
        def part_of(segment: Segment) -> matrices.Part:
            if self._packs(segment):
                return matrices.place_packed(segment, allocate)
            outputs = slice(segment.first_output, segment.first_output + segment.matrix.outputs)
            return matrices.Part(outputs, allocate([segment.matrix.outputs, matrix.inputs], self._dtype))

        if matrices.may_share_order(segments := reader.segments(matrix)) and not matrix.absorbed:
            self._wholes[matrix], self._on_gpu.packed[matrix] = matrices.place_side_by_side(matrix, segments, allocate)
        elif any(map(self._packs, segments)):
            self._on_gpu.packed[matrix] = list(map(part_of, segments))
        else:
            super()._place_matrix(matrix, reader, allocate)

    def _fill_matrix(self, matrix: Matrix, reader: WeightReader) -> None:
        if matrix not in self._on_gpu.packed:
            super()._fill_matrix(matrix, reader)
            return
        for part, segment in zip(self._on_gpu.packed[matrix], reader.segments(matrix), strict=True):
            if isinstance(part.weights, Tensor):
                self._fill_floats(part.weights, segment, reader)
            else:
                matrices.fill_packed(part, segment, reader, self.gpu)

    def packed_forms(self) -> list[Matrix]:
        """One quantized matrix for each set of compiled kernels."""
        return list({self.form_of(matrix): matrix for matrix in self._on_gpu.packed}.values())

    def run_matmuls(self, matrix: Matrix) -> None:
        """Runs a quantized matmul at each tile size, so that Triton compiles it now."""
        for rows in (*(size - 1 for size in ROW_TILES), MAX_ROWS + 1):
            x = torch.zeros(rows, matrix.inputs, dtype=self._dtype, device=self.gpu.place)
            self.encoder_ops().linear(x, matrix)

    def run_experts(self, experts: Experts, most_rows: int) -> None:
        """Runs experts with wide tiles, which may take more rows than any graph has, so that Triton compiles them."""
        if experts.up[0] not in self._on_gpu.packed and experts.up[0] not in self._loaded.weights:
            return  # they are on the CPU
        rows = min(rows_for_wide_tiles(len(experts.up), experts.top_k), most_rows)
        x = torch.zeros(rows, experts.up[0].inputs, dtype=self._dtype, device=self.gpu.place)
        routes = x.new_zeros(rows, 2 * experts.top_k, dtype=torch.float32)
        TritonOps(self._loaded, self._on_gpu, rows, None, None).experts(x, routes, experts)

    def _pool(self, use: Literal["blocks", "states"], count: int, each_bytes: int) -> tuple[Tensor, CacheMemory | None]:
        size = count * (each_bytes + pools.CHECKSUM_BYTES)
        if self._is_on_scratch or not (region := self.keeper.region(use, str(each_bytes), size, count)):
            return super()._pool(use, count, each_bytes)
        pool = self._kept_pools[use] = pools.KeptPool(self.gpu, region, count, each_bytes)
        return pool.rows, pool.memory

    def _seal(self, batch: Batch, rows: int) -> None:
        for use, pool in self._kept_pools.items():
            pool.seal((pools.filled_blocks if use == "blocks" else pools.snapshots)(batch, rows))

    @contextlib.contextmanager
    def on_scratch(self) -> Iterator[None]:
        """The caches that are allocated in this block are dropped at its end."""
        self._is_on_scratch, description = True, self.description
        yield
        self._is_on_scratch, self.description = False, description
        self._loaded.caches, self._loaded.pooled_keys, self._loaded.states = [], [], []
        gc.collect()  # recordings are part of cycles
        torch.cuda.empty_cache()

    def randomize_caches(self) -> None:
        caches = [cache[layer] for _, cache in self._loaded.caches for layer in range(len(cache))]
        for stored in (
            *caches,
            *self._loaded.pooled_keys,
            *(each for states in self._loaded.states for each in states[1:]),
        ):
            stored[:] = torch.randn_like(stored[:])

    @contextlib.contextmanager
    def intercepting(self, intercept: Callable[..., object]) -> Iterator[None]:
        self._on_gpu.intercept = intercept
        yield
        self._on_gpu.intercept = None

    def kernel_check(self) -> KernelCheck:
        return KernelCheck(self._loaded, self._on_gpu, self.check_weights)

    def record(
        self, function: Callable[[Ops[Tensor]], Tensor], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Tensor]:
        def compute(buffers: StepBuffers | None, rows: int) -> Tensor:
            return function(self._extended(TritonOps(self._loaded, self._on_gpu, rows, adapter_slots, buffers)))

        if step is None:
            return EagerRecording(lambda rows: compute(None, rows))
        recording = GraphedRecording(compute, step, self.gpu)
        recording.after_run = lambda rows: self._seal(step, rows)
        if self._may_pad and not self._on_gpu.intercept:
            recording.warm_up(self.parts, graphs=self.may_use_graphs)
        if recording.replays:
            self.description = self.description.removesuffix(" and CUDA graphs") + " and CUDA graphs"
        return recording

    def encoder_ops(self) -> PackedOps:
        return PackedOps(self._loaded, self._on_gpu)

    def sample(self, logits: Tensor, rows: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        if not self.parts.works("sample"):
            return super().sample(logits, rows, first)
        return sample(self.gpu, logits, rows, self._loaded.sampled_ids[first : first + len(rows)])
