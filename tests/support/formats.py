"""Random matrices in every weight format, each with its values as the format's own makers decode them."""

import gguf
import numpy as np
import torch

from outlast.backends.weights import E4M3, E4M3_STEP, IntegerRows, Quantized
from outlast.models.loading.gguf.blocks import BLOCK_TYPES

NAMES = [*BLOCK_TYPES, "FP8", "FP8 in blocks"]


def random_blocks(name, outputs, inputs, rng):
    """Random bytes as a ggml tensor. Of many blocks, it keeps those whose weights are of an ordinary size."""
    kind = gguf.GGMLQuantizationType[name]
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (16384 * 32 // block_inputs, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = abs(gguf.dequantize(blocks, kind)).max(1)
    if name == "TQ2_0":
        blocks[:, :64] &= ~(blocks[:, :64] >> 1 & 0x55)  # 3 is not a ternary digit
    usable = blocks[(sizes > 0.02) & (sizes < (300 if name == "NVFP4" else 1))]
    return usable[rng.integers(len(usable), size=(outputs, inputs // block_inputs))].reshape(outputs, -1)


def random_matrix(name, outputs, inputs, seed=0):
    """Its format, its `IntegerRows`, and its weights as floats."""
    rng = np.random.default_rng(seed)
    if name in BLOCK_TYPES:
        rows, kind = random_blocks(name, outputs, inputs, rng), BLOCK_TYPES[name]
        return kind.quantized, kind.unpack(rows), gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    group = inputs if name == "FP8" else 128
    codes = torch.tensor(rng.normal(0, 90, (outputs, inputs)).clip(-448, 448)).to(torch.float8_e4m3fn)
    scales = rng.uniform(1e-4, 1e-3, (outputs, -(-inputs // group))).astype(np.float32)
    rows = IntegerRows(codes.view(torch.uint8).numpy(), None, scales * np.float32(E4M3_STEP))
    return Quantized(8, group, table=E4M3), rows, codes.float().numpy() * scales.repeat(group, 1)[:, :inputs]
