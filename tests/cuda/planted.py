"""Plants faults in the functions that launch kernels, in this process or, by `VARIABLE`, in every worker."""

import ctypes
import os
import time
from importlib import import_module

import torch
from triton.compiler.errors import CompilationError

VARIABLE = "OUTLAST_TEST_PLANTED"
LAUNCHERS = {
    "add_norm": "kernels.rowwise.add_norm",
    "activate": "kernels.rowwise.activate",
    "soft_cap": "kernels.rowwise.soft_cap",
    "rotate_and_store": "kernels.rowwise.rotate_and_store",
    "store_latents": "kernels.rowwise.store_latents",
    "attention": "kernels.attention.attention",
    "experts": "ops.grouped_matmul",
    "convolve": "kernels.recurrence.convolve",
    "selective_scan": "kernels.recurrence.selective_scan",
    "delta_rule": "kernels.recurrence.delta_rule",
    "quantized_matmul": "kernels.quantized.matmul",
    "dequantize": "kernels.quantized.dequantize",
    "sample": "sampling.sample_tokens",
}
_WRITTEN = {
    "soft_cap": 0,
    "store_latents": 2,
    "quantized_matmul": 2,
    "sample": 3,
}  # the output's argument


def plant(part, fault, set_attribute=setattr):
    """`fault` gets the kernel's output, and then its arguments."""
    path, name = f"outlast.backends.cuda.{LAUNCHERS[part]}".rsplit(".", 1)
    launch = getattr(module := import_module(path), name)

    def faulty(*args, **kwargs):
        result = launch(*args, **kwargs)
        fault(args[_WRITTEN[part]] if result is None else result, *args)
        return result

    set_attribute(module, name, faulty)


def one_wrong_number(out, *_):
    out[(-1,) * out.ndim] += 1 + out.abs().max()


def no_compile(*_):
    raise CompilationError(None, None, "planted in the compiler") from NameError("planted in the compiler")


def segfault(*_):
    ctypes.string_at(0)


def hang(out, *_):
    """Burns CPU time, as a host does that waits for a kernel."""
    if out.is_cuda:
        torch.cuda._sleep(60 * 10**9)
    else:
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            pass


def ruin(out, *_):
    """An error that every later call on the GPU gives too."""
    if out.is_cuda:
        torch._assert_async(out.new_zeros(1))
        return

    def fence(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nwith more lines of advice")

    import_module("outlast.backends.torch.device").Device.fence = fence


def overwrite_weights(out, residual, update, weight, *_):
    weight += 1
    out += 1


def install():
    for rule in os.environ[VARIABLE].split():
        part, fault = rule.split("=")
        plant(part, globals()[fault])
