"""Which matrices `quantization="int4"` rounds, and to how many bits.

For each byte, attention and the last layers lose several times as much to rounding as the rest, so they get a fifth
bit. The whole stays smaller than llama.cpp's Q4_K_M.
"""

from outlast.backends.protocol import ClampedGate, Experts
from outlast.backends.rounding import Rounding
from outlast.backends.weights import Matrix
from outlast.models.decoder import Decoder, parts_of
from outlast.models.layers.blocks import Mlp


def int4_roundings(model: Decoder) -> dict[Matrix, Rounding]:
    roundings, depth = dict.fromkeys(model.layer_matrices(), Rounding(5)), len(model.layers)
    for number, layer in enumerate(model.layers):
        bits = 5 if number >= depth - depth // 8 else 4
        for part in parts_of(layer.mlp):
            if isinstance(part, Mlp):
                roundings |= {part.up: Rounding(bits), part.down: Rounding(bits, up=part.up)}
            elif isinstance(part, Experts):
                alternates = isinstance(part.activation, ClampedGate)
                for up, down in zip(part.up, part.down, strict=True):
                    roundings |= {up: Rounding(bits), down: Rounding(bits, up=up, alternates=alternates)}
    roundings[model.embedding] = Rounding(5, scales_columns=False)
    if model.layer_inputs:
        roundings[model.layer_inputs.embedding] = Rounding(5, scales_columns=False)
    roundings |= {block.table: Rounding(5, scales_columns=False) for block in model.ngram_blocks()}
    roundings[model.head] = Rounding(6, scales_columns=False)
    if model.final_norm.centered:  # GPT-2's last activations are massive, and its head needs all of int8
        del roundings[model.head]
    return {matrix: rounding for matrix, rounding in roundings.items() if not matrix.is_delicate}
