"""The transformer layers that the vision encoders share."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from outlast.backends.batch import MAX_HEAD_DIM, Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common.errors import InvalidInputError
from outlast.models.config import Config
from outlast.models.layers.blocks import Mlp, mlp_of


@dataclass(frozen=True, kw_only=True)
class EncoderLayer:
    attention_norm: Norm
    qkv: Matrix
    heads: int
    output: Matrix
    mlp_norm: Norm
    mlp: Mlp
    windowed: bool = False

    def __post_init__(self) -> None:
        if self.output.inputs % self.heads or self.output.inputs > self.heads * MAX_HEAD_DIM:
            raise InvalidInputError(f"vision_config needs heads of one size, at most {MAX_HEAD_DIM}.", "model")

    @classmethod
    def of_clip(cls, name: str, config: Config) -> "EncoderLayer":
        """Builds a layer with the tensor names and config keys of CLIP and SigLIP."""
        hidden, inner = map(config.size, ("hidden_size", "intermediate_size"))
        eps = config.number("layer_norm_eps")
        return cls(
            attention_norm=Norm.layer(f"{name}.layer_norm1", hidden, eps),
            qkv=Matrix.of({f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}, hidden, bias=True),
            heads=config.size("num_attention_heads"),
            output=Matrix.of({f"{name}.self_attn.out_proj": hidden}, hidden, bias=True),
            mlp_norm=Norm.layer(f"{name}.layer_norm2", hidden, eps),
            mlp=mlp_of(f"{name}.mlp", "fc1 fc2", (hidden, inner, hidden), config.activation("hidden_act")),
        )


def encode(
    ops: TowerOps[Array],
    layers: Sequence[EncoderLayer],
    x: Array,
    rows: int,
    angles: Array | None = None,
    windows: Sequence[int] = (),
) -> Generator[float, None, None]:
    """Runs the layers on `x` in place. A windowed layer attends within runs of the lengths in `windows`."""
    for layer in layers:
        spans = windows if layer.windowed else [rows]
        qkv = ops.linear(ops.add_norm(x, None, layer.attention_norm), layer.qkv)
        update = ops.linear(ops.dense_attention(qkv, angles, layer.heads, spans), layer.output)
        del qkv
        yield rows * (layer.qkv.size + layer.output.size) + 2 * layer.output.inputs * sum(span**2 for span in spans)
        ops.add(x, layer.mlp(ops, ops.add_norm(x, update, layer.mlp_norm)))
        yield rows * (layer.mlp.up.size + layer.mlp.down.size)


@dataclass(frozen=True, kw_only=True)
class Siglip:
    """SigLIP's encoder, on a square image of one size."""

    patch_size: int
    patch_embedding: Matrix
    position_embedding: Matrix
    layers: tuple[EncoderLayer, ...]
    final_norm: Norm

    @classmethod
    def of(cls, prefix: str, config: Config) -> "Siglip":
        hidden, patch, name = config.size("hidden_size"), config.size("patch_size"), f"{prefix}embeddings"
        patches, indexes = (config.size("image_size") // patch) ** 2, range(config.size("num_hidden_layers"))
        return cls(
            patch_size=patch,
            patch_embedding=Matrix.of(
                {f"{name}.patch_embedding": hidden}, 3 * patch**2, bias=True, input_shape=(3, patch, patch)
            ),
            position_embedding=Matrix.of({f"{name}.position_embedding": patches}, hidden),
            layers=tuple(EncoderLayer.of_clip(f"{prefix}encoder.layers.{index}", config) for index in indexes),
            final_norm=Norm.layer(f"{prefix}post_layernorm", hidden, config.number("layer_norm_eps")),
        )

    @property
    def side(self) -> int:
        """The patches along each edge."""
        return math.isqrt(self.position_embedding.outputs)

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        """Returns a row for each patch."""
        numbers = np.arange(self.side**2, dtype=np.int32)
        x = ops.linear(ops.array(patches_of(pixels, self.patch_size).reshape(len(numbers), -1)), self.patch_embedding)
        ops.add(x, ops.embed(self.position_embedding, numbers))
        yield from encode(ops, self.layers, x, len(numbers))
        return ops.add_norm(x, None, self.final_norm)


def patches_of(pixels: Floats, size: int) -> Floats:
    """Cuts [channels, height, width] into [rows, columns, values], in a patch convolution's order of values."""
    channels, rows, columns = len(pixels), pixels.shape[1] // size, pixels.shape[2] // size
    cut = pixels[:, : rows * size, : columns * size].reshape(channels, rows, size, columns, size)
    return cut.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)
