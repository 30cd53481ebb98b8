"""The CUDA `Backend`. Under TRITON_INTERPRET it runs on the CPU."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from outlast.backends.batch import Batch, Indices
from outlast.backends.cuda import matrices
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.graphs import GraphedRecording
from outlast.backends.cuda.kernels.quantized import MAX_ROWS, ROW_TILES
from outlast.backends.cuda.ops import GpuState, PackedOps, TritonOps
from outlast.backends.cuda.sampling import sample
from outlast.backends.cuda.step import StepBuffers
from outlast.backends.protocol import Ops, Recording, Sampled, SamplingRow, Traits
from outlast.backends.torch.backend import EagerRecording, TorchBackend
from outlast.backends.weights import Matrix, Segment, Weight, WeightReader
from outlast.common.ipc.progress import ProgressPage

_LOGIT_ROWS = 256  # so that a large decode batch reads the LM head once
_WITH_GRAPHS = " and CUDA graphs"


class CudaBackend(TorchBackend):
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
    ) -> None:
        super().__init__(dtype=dtype, threads=threads, progress=progress, device=gpu)
        self._gpu, self._packs_floats, self._graphs = gpu, bool(quantization), graphs
        self._on_gpu = GpuState(gpu)
        self.traits = Traits(_LOGIT_ROWS, overlaps=True, gpu_memory_bytes=gpu.memory_bytes(memory_share))
        self.description = f"{gpu.name} in {dtype}, with Triton kernels{_WITH_GRAPHS * (graphs and gpu.is_gpu)}"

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

    def _load_matrix(self, matrix: Matrix, reader: WeightReader) -> None:
        if not any(map(self._packs, segments := reader.segments(matrix))):
            super()._load_matrix(matrix, reader)
            return
        parts = []
        for segment in segments:
            outputs = slice(segment.first_output, segment.first_output + segment.matrix.outputs)
            if self._packs(segment):
                parts.append(matrices.Part(outputs, *matrices.load_packed(segment, reader, self._gpu)))
            else:
                parts.append(matrices.Part(outputs, self._dense(segment.matrix, reader)))
        self._on_gpu.packed[matrix] = parts

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        super().load_weights(weights, reader)
        self._warm_up_matmuls()

    def _warm_up_matmuls(self) -> None:
        """Runs each form of quantized matmul at each tile size, so that Triton compiles it now."""
        forms = {tuple(part.form for part in parts): matrix for matrix, parts in self._on_gpu.packed.items()}
        for matrix in forms.values():
            for rows in (*ROW_TILES, MAX_ROWS + 1):
                self._loaded.progress.advance()
                x = torch.zeros(rows, matrix.inputs, dtype=self._dtype, device=self._gpu.place)
                matrices.matmul(x, self._on_gpu.packed[matrix], self._gpu)
        torch.cuda.empty_cache()  # before the KV cache takes the rest

    def record(
        self, function: Callable[[Ops[Tensor]], Tensor], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Tensor]:
        def compute(buffers: StepBuffers | None, rows: int) -> Tensor:
            return function(TritonOps(self._loaded, self._on_gpu, rows, adapter_slots, buffers))

        if step is None:
            return EagerRecording(lambda rows: compute(None, rows))
        recording = GraphedRecording(compute, step, self._gpu, graphs=self._graphs)
        if not recording.allows_graphs:
            self.description = self.description.removesuffix(_WITH_GRAPHS)
        return recording

    def encoder_ops(self) -> PackedOps:
        return PackedOps(self._loaded, self._on_gpu)

    def sample(self, logits: Tensor, rows: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        return sample(self._gpu, logits, rows, self._loaded.sampled_ids[first : first + len(rows)])
