"""Moves arrays between NumPy and a PyTorch device, without making the host wait for the device's queue."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Allocate: TypeAlias = Callable[[Sequence[int], torch.dtype], Tensor]


def allocator(place: torch.device) -> Allocate:
    return lambda shape, dtype: torch.empty(*shape, dtype=dtype, device=place)


def as_tensor(values: NDArray[Any]) -> Tensor:
    """Converts to a tensor, without a copy where possible. A uint16 array is taken to hold bfloat16 bits."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype == np.uint16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


class Device:
    def __init__(self, name: str) -> None:
        self.place = torch.device(name)
        self.is_gpu = self.place.type == "cuda"
        self._pins = self.is_gpu and _can_pin()
        self._reading = torch.cuda.Stream() if self.is_gpu else None  # so that no read waits behind the next step

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Copies to the device. `values` may be overwritten at once: PyTorch keeps a pinned copy until it is read."""
        host = as_tensor(values)
        into = torch.empty_like(host, device=self.place) if into is None else into
        return into.copy_(host.pin_memory() if self._pins else host, non_blocking=self._pins)

    def fence(self) -> Callable[[], object]:
        """Returns a function that waits for the work that is queued now, and raises if any of it has faulted."""
        if not self.is_gpu:
            return lambda: None
        reached = torch.cuda.Event()
        reached.record()
        return reached.synchronize

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        """Returns a function that gives the tensors as lists. It waits only for the work that is queued now."""
        if not self.is_gpu:
            return lambda: [tensor.tolist() for tensor in tensors]
        if self._pins:
            copies = [torch.empty_like(each, device="cpu", pin_memory=True).copy_(each, True) for each in tensors]
        await_copies = self.fence()

        def finish() -> list[Any]:
            await_copies()
            with torch.cuda.stream(self._reading):
                return [tensor.tolist() for tensor in (copies if self._pins else tensors)]

        return finish


def _can_pin() -> bool:
    """Whether pinned memory is available. Under WSL2 it may not be."""
    try:
        torch.empty(1 << 20, pin_memory=True)
    except RuntimeError:
        return False
    return True
