"""The ops of a model some of whose routed experts run on the native kernels, while PyTorch's device runs the rest."""

from typing import Any

import torch
from torch import Tensor

from outlast.backends.cpu.experts import RecordedExperts
from outlast.backends.protocol import Experts
from outlast.backends.torch.ops import TorchOps


class OffloadingOps:
    def __init__(self, ops: TorchOps, host: RecordedExperts) -> None:
        self._ops, self._host = ops, host

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := getattr(self._ops, name))
        return method

    def experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        if experts not in self._host:
            return self._ops.experts(x, routes, experts)
        for buffer, values in zip(self._host.inputs(experts), (x, routes), strict=True):
            torch.from_numpy(buffer[: len(x)]).copy_(values.float())  # waits for the device
        return self._ops.array(self._host.run(experts, len(x)))
