"""The CUDA driver's virtual memory management (VMM), whose allocations can be exported as file descriptors.

An allocation lives for as long as any process has it mapped, or has a descriptor of it.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outlast.common.sizes import round_up

_PINNED, _DESCRIPTOR, _ON_DEVICE, _READ_WRITE, _RECOMMENDED = 1, 1, 1, 3, 1
_NONE = c_uint64(0)  # for flags, offsets and hints


class DriverError(RuntimeError):
    pass


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("for_windows", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        _library().cuGetErrorName(status, byref(known := c_char_p()))
        raise DriverError(f"{name} gave {known.value.decode() if known.value else status}")


def cuda_version() -> str:
    _call("cuDriverGetVersion", byref(version := c_int()))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _location() -> _Location:
    """The device of this thread's context, which PyTorch has made by now."""
    _call("cuCtxGetDevice", byref(device := c_int()))
    return _Location(_ON_DEVICE, device)


class Allocation(NamedTuple):
    fd: int
    size: int


@contextlib.contextmanager
def allocated(least_bytes: int) -> Iterator[Allocation]:
    """Allocates GPU memory, which stays after the block only if it has been mapped or its descriptor was passed on."""
    properties = _Properties(_PINNED, _DESCRIPTOR, _location())
    _call("cuMemGetAllocationGranularity", byref(granularity := c_size_t()), byref(properties), _RECOMMENDED)
    size = round_up(least_bytes, granularity.value)
    _call("cuMemCreate", byref(handle := c_uint64()), c_size_t(size), byref(properties), _NONE)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_call, "cuMemRelease", handle)
        _call("cuMemExportToShareableHandle", byref(fd := c_int(-1)), handle, _DESCRIPTOR, _NONE)
        cleanup.callback(os.close, fd.value)
        yield Allocation(fd.value, size)


def mapped(allocation: Allocation, device: torch.device, unmapping: contextlib.ExitStack) -> Tensor:
    """Returns the allocation's bytes, which are valid until `unmapping` is closed."""
    size = c_size_t(allocation.size)
    _call("cuMemImportFromShareableHandle", byref(handle := c_uint64()), c_void_p(allocation.fd), _DESCRIPTOR)
    unmapping.callback(_call, "cuMemRelease", handle)
    _call("cuMemAddressReserve", byref(address := c_uint64()), size, _NONE, _NONE, _NONE)
    unmapping.callback(_call, "cuMemAddressFree", address, size)
    _call("cuMemMap", address, size, _NONE, handle, _NONE)
    unmapping.callback(_call, "cuMemUnmap", address, size)
    _call("cuMemSetAccess", address, size, byref(_Access(_location(), _READ_WRITE)), c_size_t(1))
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * size.value).from_address(address.value), dtype=torch.uint8)
    interface = {"shape": (size.value,), "typestr": "|u1", "data": (address.value, False), "version": 3}
    described: Any = SimpleNamespace(__cuda_array_interface__=interface)
    memory = torch.as_tensor(described, device=device)
    if memory.data_ptr() != address.value:
        raise DriverError("PyTorch made a copy of the mapped memory")
    return memory
