"""What only a real GPU has: memory limits and CUDA graphs. On other devices the same kernels run without them."""

from collections.abc import Callable

import torch

from outlast.backends.torch.device import Device
from outlast.common.errors import InvalidInputError

_LEFT_FREE_BYTES = 256 << 20  # libraries load their kernels lazily
_CONTEXT_BYTES = 512 << 20  # roughly the CUDA context, which this process holds before its first tensor
_SM_COUNT_WITHOUT_GPU = 4


class Gpu(Device):
    def __init__(self, name: str) -> None:
        if name == "cuda" and not torch.cuda.is_available():
            raise InvalidInputError("PyTorch cannot use the GPU. device='cpu' runs without it.", "device")
        super().__init__(name)
        self.name, self.sm_count = name, _SM_COUNT_WITHOUT_GPU
        if self.is_gpu:
            properties = torch.cuda.get_device_properties(self.place)
            self.name, self.sm_count = properties.name, properties.multi_processor_count
            # A graph cannot be captured on the default stream, and cuBLAS keeps a workspace for each stream.
            self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            torch.cuda.set_stream(self._stream)

    def memory_bytes(self, share: float) -> int | None:
        """The memory to use: `share` of the total whatever other programs hold, but no more than is free."""
        if not self.is_gpu:
            return None
        free, total = torch.cuda.mem_get_info()
        return max(min(int(share * total) - _CONTEXT_BYTES, free - _LEFT_FREE_BYTES), 0)

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Captures `work` in a CUDA graph. `work` must have run before, since a capture cannot compile or load."""
        if not self.is_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            work()
        return graph.replay
