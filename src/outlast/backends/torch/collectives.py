"""The collectives among the ranks of one machine: NCCL on GPUs, and gloo on a CPU."""

import os
from datetime import timedelta
from typing import Protocol

import torch
from torch import Tensor, distributed

from outlast.common import machine

_NEVER = timedelta(days=7)  # the engine's watchdog decides when a group has stalled
# NCCL moves data by NVLink, PCIe or shared memory, and uses sockets to set that up. Its RAS service would take a port.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
_ON_LOOPBACK |= {"NCCL_NET": "Socket"}  # and not a network that a cloud's image names, or has a plugin for


class Collectives(Protocol):
    """Both calls work in place, on a contiguous tensor. On a GPU they are only queued."""

    def all_reduce(self, x: Tensor) -> None: ...

    def broadcast(self, x: Tensor) -> None:
        """Copies rank 0's tensor to the others."""


class ProcessGroup:
    def __init__(self, rank: int, ranks: int, store_fd: int, *, on_gpu: bool) -> None:
        """Waits for the other ranks. They meet in a file, since PyTorch's TCP store listens on every interface."""
        os.environ.update(_ON_LOOPBACK)
        os.environ.pop("NCCL_COMM_ID", None)  # an address that would override the interface
        # NCCL would connect each algorithm at its first use, in GPU memory that the KV cache has taken by then.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        device = torch.device("cuda", rank) if on_gpu else None
        if device:
            torch.cuda.set_device(device)
        store = distributed.FileStore(machine.path_of(store_fd), ranks)  # type: ignore[attr-defined]
        store.set_timeout(_NEVER)
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=ranks, timeout=_NEVER, device_id=device
        )
        trial = torch.full([1 << 20], float(rank), device=device)
        distributed.all_reduce(trial)
        is_right = bool((trial == sum(range(ranks))).all())
        distributed.broadcast(trial.fill_(rank + 1), 0)
        if not (is_right and (trial == 1).all()):
            raise RuntimeError("what the ranks send each other arrives damaged. On GPUs, try NCCL_P2P_DISABLE=1")

    def all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x)

    def broadcast(self, x: Tensor) -> None:
        distributed.broadcast(x, 0)
