"""What only a real GPU has: memory limits and CUDA graphs. On other devices the same kernels run without them."""

import functools
import gc
import platform
from collections.abc import Callable
from typing import Any

import torch
import triton

from outlast.backends.cuda.memory import driver
from outlast.backends.torch.device import Device
from outlast.common import machine
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.progress import ProgressPage

_LEFT_FREE_BYTES = 256 << 20  # libraries load their kernels lazily
_CONTEXT_BYTES = 512 << 20  # roughly the CUDA context, which this process holds before its first tensor
_MAX_MIXED_ROWS = 256  # in a graph with prefills. A larger step keeps the GPU busy while the host launches the next
_SM_COUNT_WITHOUT_GPU = 4


class Gpu(Device):
    def __init__(self, name: str) -> None:
        if name == "cuda" and not torch.cuda.is_available():
            raise InvalidInputError("PyTorch cannot use the GPU. device='cpu' runs without it.", "device")
        super().__init__(name)
        self.name, self.sm_count, self.has_graphs = name, _SM_COUNT_WITHOUT_GPU, self.is_gpu
        self.max_mixed_rows = _MAX_MIXED_ROWS if self.is_gpu else 0
        if self.is_gpu:
            properties = torch.cuda.get_device_properties(self.place)
            self.name, self.sm_count = properties.name, properties.multi_processor_count
            # A graph cannot be captured on the default stream, and cuBLAS keeps a workspace for each stream.
            self._stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and images come in many

    def describe(self) -> str:
        """All about this machine that a self-check's verdict can depend on."""
        software = f"PyTorch {torch.__version__}, Triton {triton.__version__}, Python {platform.python_version()}"
        if not self.is_gpu:
            return f"Triton's interpreter; {software}"
        capability = "{}.{}".format(*torch.cuda.get_device_capability())
        release = machine.nvidia_driver_release() or platform.release()
        card = f"{self.name}, compute capability {capability}, {self.sm_count} SMs"
        return f"{card}; driver for CUDA {driver.cuda_version()} ({release}); {software}"

    def memory_bytes(self, share: float, held_bytes: int) -> int | None:
        """The memory to use: `share` of the total whatever other programs hold, but no more than is free or held."""
        if not self.is_gpu:
            return None
        free, total = torch.cuda.mem_get_info()
        return max(min(int(share * total) - _CONTEXT_BYTES, free + held_bytes - _LEFT_FREE_BYTES), 0)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that PyTorch takes from the GPU for `work`, with all that it rounds up and keeps."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        work()
        return torch.cuda.max_memory_reserved() - before

    def graph_pool(self) -> Any:
        """Memory for several graphs to share. PyTorch cannot use a pool again once its last graph is gone."""
        return torch.cuda.graph_pool_handle() if self.is_gpu else None

    def capture(self, work: Callable[[], object], pool: Any = None) -> Callable[[], object]:
        """Captures `work` in a CUDA graph. `work` must have run before, since a capture cannot compile or load.

        A stream's graphs must end together: one's end frees the cuBLAS workspace whose address the others hold.
        """
        if not self.is_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an older graph would free memory, which ruins a capture
        try:
            with torch.cuda.graph(graph, pool, self._stream):
                work()
        finally:
            gc.enable()
        return graph.replay


def count_only_compiling(progress: ProgressPage) -> None:
    """From now on, CPU time is a sign of progress only in Triton's compiler. A wait for a hung kernel burns it too.

    Triton's own hooks write a kernel's constants as JSON, which a weight layout is not, so this wraps the compiler.
    """
    compile_kernel = getattr(triton.compiler.compile, "__wrapped__", triton.compiler.compile)

    @functools.wraps(compile_kernel)
    def compiling(*args: Any, **kwargs: Any) -> Any:
        progress.may_spin = False
        try:
            return compile_kernel(*args, **kwargs)
        finally:
            progress.may_spin = True

    triton.compiler.compile, progress.may_spin = compiling, True
