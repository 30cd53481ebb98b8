"""What only a real card has. On any other device the same kernels and steps run without it."""

from collections.abc import Callable

import torch

from outlast.backends.torch.device import Device
from outlast.common.errors import InvalidInputError

_LEFT_FREE_BYTES = 256 << 20  # libraries load their kernels as they go
_CONTEXT_BYTES = 512 << 20  # about what this process holds before its first tensor
_PROCESSORS_ELSEWHERE = 4


class Card(Device):
    def __init__(self, name: str) -> None:
        if name == "cuda" and not torch.cuda.is_available():
            raise InvalidInputError("PyTorch cannot use the GPU. device='cpu' runs without it.", "device")
        super().__init__(name)
        self.name, self.processors = name, _PROCESSORS_ELSEWHERE
        if self.is_gpu:
            properties = torch.cuda.get_device_properties(self.place)
            self.name, self.processors = properties.name, properties.multi_processor_count
            # A graph cannot be captured on the default stream, and cuBLAS keeps a workspace for each stream.
            self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            torch.cuda.set_stream(self._stream)

    def memory_bytes(self, share: float) -> int | None:
        """Other programs' memory does not count towards the share, but only what is free can be had."""
        if not self.is_gpu:
            return None
        free, total = torch.cuda.mem_get_info()
        return max(min(int(share * total) - _CONTEXT_BYTES, free - _LEFT_FREE_BYTES), 0)

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """`work` must have run before, since nothing can be compiled or loaded during a capture."""
        if not self.is_gpu:
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            work()
        return graph.replay
