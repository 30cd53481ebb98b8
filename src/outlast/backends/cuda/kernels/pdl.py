"""Programmatic dependent launch (PDL): from Hopper on, a decode's hundreds of tiny kernels can overlap."""

import functools
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def compiles_for(capability: int) -> bool:
    """Whether the target has at least this compute capability, such as 90 for Hopper."""
    return not triton.knobs.runtime.interpret and cuda_capability_geq(*divmod(capability, 10))


switch = SimpleNamespace(is_on=True)  # the self-check's. In an ordinary launch, `await_inputs` has nothing to wait for


@functools.cache
def _has_pdl() -> bool:
    return bool(compiles_for(90))


def uses_pdl() -> bool:
    """The value for `launch_pdl`. Every program of such a kernel must call `await_inputs` before using activations."""
    return bool(switch.is_on) and _has_pdl()


@triton.jit
def await_inputs() -> None:
    if compiles_for(90):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Prefetches `size` bytes into the L2 cache. Before `await_inputs`, this uses otherwise idle bandwidth."""
    if compiles_for(90):
        tl.inline_asm_elementwise(
            """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=&r,l,r",
            [start, size],
            tl.int32,
            is_pure=False,
            pack=1,
        )
