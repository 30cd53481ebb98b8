"""A stand-in for a CUDA graph: it repeats the captured calls on the same tensors, and runs none of their Python."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from outlast.backends.cuda.gpu import Gpu

_FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh")  # each waits for the device, or reads the host


class _Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not any(name in str(function) for name in _FORBIDDEN), f"{function} cannot be captured"
        result = function(*args, **kwargs or {})

        def again():
            fresh = function(*args, **kwargs or {})
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return result


class TracingGpu(Gpu):
    def __init__(self):
        super().__init__("cpu")
        self.has_graphs, self.max_mixed_rows = True, 16

    def capture(self, work, pool=None):
        from triton.runtime.interpreter import GridExecutor

        trace, launch = _Trace(), GridExecutor.__call__

        def traced_launch(*args, **kwargs):
            trace.calls.append(lambda: launch(*args, **kwargs))
            with _disable_current_modes():
                launch(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(GridExecutor, "__call__", traced_launch))
            stack.enter_context(mock.patch.object(self, "upload", side_effect=AssertionError("a captured upload")))
            stack.enter_context(trace)
            work()
        return lambda: [call() for call in trace.calls]
