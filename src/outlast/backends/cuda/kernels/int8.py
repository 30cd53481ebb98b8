"""Device functions for the int8 KV cache, whose format `backends/torch/int8_cache.py` describes."""

import triton
import triton.language as tl


@triton.jit
def hadamard(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Transforms each BLOCK adjacent columns of a float32 tile. Every stage has the same form."""
    blocks = x.reshape(x.numel // BLOCK, BLOCK)
    for stage in tl.static_range(6):
        if 1 << stage < BLOCK:
            even, odd = tl.split(blocks.reshape(x.numel // BLOCK, BLOCK // 2, 2))
            blocks = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(x.numel // BLOCK, BLOCK)
    return blocks.reshape(x.shape[0], x.shape[1]) * BLOCK**-0.5


@triton.jit
def quantize(x: tl.tensor) -> tl.tuple:
    """Returns each row's levels and scale. A number that is not finite is a fault, which the scale passes on."""
    scales = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30) / 127
    return tl.floor(x / scales + 0.5).to(tl.int8), scales + tl.sum(x - x, 1, keep_dims=True)
