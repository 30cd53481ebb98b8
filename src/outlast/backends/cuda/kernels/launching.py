"""From Hopper on, a kernel can start while the one before it runs. A decode has hundreds that take microseconds."""

import functools

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def compiles_for(capability: int) -> bool:
    """At least that one, as in 90 for Hopper."""
    return not triton.knobs.runtime.interpret and cuda_capability_geq(*divmod(capability, 10))


@functools.cache
def starts_early() -> bool:
    """For `launch_pdl`. Such a kernel must call `await_inputs` in every program, before it touches an activation."""
    return bool(compiles_for(90))


@triton.jit
def await_inputs() -> None:
    if compiles_for(90):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Has that many bytes brought into the L2 cache. Before `await_inputs`, that uses a bus that would be idle."""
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
