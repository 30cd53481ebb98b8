"""Gemma 4 with images: a vision encoder for any aspect ratio, whose patches are average-pooled in squares."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from outlast.backends.batch import MAX_HEAD_DIM, Floats
from outlast.backends.protocol import Activation, Array, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks
from outlast.models.decoder import Decoder, Tower
from outlast.models.families.gemma4 import Gemma4Text
from outlast.models.family import Family
from outlast.models.layers.encoder import patches_of
from outlast.models.vision import Pixels, VisionFamily

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


@dataclass(frozen=True)
class _Linear:
    matrix: Matrix
    bounds: Vector | None

    def __call__(self, ops: TowerOps[Array], x: Array) -> Array:
        if not self.bounds:
            return ops.linear(x, self.matrix)
        bounds = ops.vector(self.bounds).tolist()
        return ops.clamp(ops.linear(ops.clamp(x, *bounds[:2]), self.matrix), *bounds[2:])


@dataclass(frozen=True, kw_only=True)
class _Layer:
    norms: tuple[Norm, ...]
    qkv: tuple[tuple[_Linear, Norm], ...]
    qkv_columns: tuple[range, ...]
    heads: int
    output: _Linear
    mlp: tuple[_Linear, _Linear, _Linear]
    activation: Activation

    def __call__(self, ops: TowerOps[Array], x: Array, angles: Array, rows: int) -> Generator[float, None, None]:
        normed, (gate, up, down) = ops.add_norm(x, None, self.norms[0]), self.mlp
        qkv = ops.join([ops.add_norm(linear(ops, normed), None, norm) for linear, norm in self.qkv])
        update = self.output(ops, ops.dense_attention(ops.columns(qkv, self.qkv_columns), angles, self.heads, [rows]))
        yield 4 * rows * self.output.matrix.size + 2 * self.output.matrix.inputs * rows**2
        normed = ops.add_norm(x, ops.add_norm(update, None, self.norms[1]), self.norms[2])
        update = down(ops, ops.gate(gate(ops, normed), self.activation, up(ops, normed)))
        ops.add(x, ops.add_norm(update, None, self.norms[3]))
        yield 3 * rows * down.matrix.size


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    patch_embedding: Matrix
    position_embeddings: tuple[Matrix, ...]  # of the column, and of the row
    rotary: Rotary
    layers: tuple[_Layer, ...]
    pool: int
    standardization: tuple[Vector, Vector] | None
    final_norm: Norm
    projection: Matrix

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        """`pixels` is [patch's row, patch's column, channels, height, width]."""
        rows, columns = pixels.shape[:2]
        row, column = np.indices((rows, columns), np.int32).reshape(2, -1)
        x = ops.linear(ops.array(2 * np.moveaxis(pixels, 2, -1).reshape(len(row), -1) - 1), self.patch_embedding)
        for table, places in zip(self.position_embeddings, (column, row), strict=True):
            ops.add(x, ops.embed(table, places))
        angles = ops.rotary_angles(np.stack([0 * row, row, column], axis=1), self.rotary)
        for layer in self.layers:
            yield from layer(ops, x, angles, len(row))
        width = self.projection.inputs
        squares = ops.values(x).reshape(rows // self.pool, self.pool, -1, self.pool, width)
        pooled = squares.mean((1, 3)).reshape(-1, width) * width**0.5
        if self.standardization:
            pooled = (pooled - ops.vector(self.standardization[0])) * ops.vector(self.standardization[1])
        return ops.linear(ops.add_norm(ops.array(pooled), None, self.final_norm), self.projection)


class Gemma4(VisionFamily):
    text_family: ClassVar[type[Family]] = Gemma4Text
    vision_defaults = {
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 100,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
    }
    image_options = ("max_soft_tokens",)
    image_processor = "Gemma4ImageProcessor"
    tower_part = "vision_tower."

    def describe(self) -> Decoder:
        return replace(super().describe(), usual_tile_tokens=self.config.size("vision_soft_tokens_per_image", 280))

    def tower(self) -> Tower:
        config, name = self.vision_config, self.prefix_before("patch_embedder.")
        hidden, dim = config.size("hidden_size"), config.size("head_dim")
        if dim % 4 or dim > MAX_HEAD_DIM or config.size("num_attention_heads") % config.size("num_key_value_heads"):
            checks.refuse("vision_config", f"heads of 4n dimensions, up to {MAX_HEAD_DIM}, in equal groups", dim)
        frequencies = (config.number("rope_theta") ** -(np.arange(dim // 4) / (dim // 4))).tolist()
        table, places = f"{name}patch_embedder.position_embedding_table", config.size("position_embedding_size")
        standardization = Vector.of(f"{name}std_bias", hidden), Vector.of(f"{name}std_scale", hidden)
        projection = f"{self.prefix_before('embed_vision.')}embed_vision.embedding_projection"
        return _VisionEncoder(
            patch_embedding=Matrix.of({f"{name}patch_embedder.input_proj": hidden}, 3 * config.size("patch_size") ** 2),
            position_embeddings=tuple(Matrix(((f"{table}[{axis}]", places),), hidden) for axis in range(2)),
            rotary=Rotary(tuple(2 * frequencies), (2,) * (dim // 4) + (1,) * (dim // 4)),
            layers=tuple(self.layer(f"{name}encoder.layers.{at}") for at in range(config.size("num_hidden_layers"))),
            pool=config.size("pooling_kernel_size"),
            standardization=standardization if config.get("standardize") else None,
            final_norm=Norm.unweighted(hidden, config.number("rms_norm_eps")),
            projection=Matrix.of({projection: self.text.hidden_size}, hidden),
        )

    def layer(self, name: str) -> _Layer:
        config, attention = self.vision_config, f"{name}.self_attn"
        hidden, inner, dim = map(config.size, ("hidden_size", "intermediate_size", "head_dim"))
        heads, kv_heads, eps = *map(config.size, ("num_attention_heads", "num_key_value_heads")), config["rms_norm_eps"]
        # This encoder's attention is unscaled, so the query norm cancels the kernel's 1 / sqrt(head_dim).
        query_norm = Norm(replace(Vector.of(f"{attention}.q_norm.weight", dim), times=dim**0.5), eps)
        keys = [heads + head // (heads // kv_heads) for head in range(heads)]
        # RoPE rotates each half of a head separately. This column order gives the usual pairing over the whole head.
        rotated = [head * dim + quarter * dim // 4 for head in (*range(heads), *keys) for quarter in (0, 2, 1, 3)]
        values = (range((key + kv_heads) * dim, (key + kv_heads + 1) * dim) for key in keys)
        return _Layer(
            norms=tuple(Norm.rms(f"{name}.{each}_layernorm", hidden, eps) for each in _NORMS),
            qkv=(
                (self.linear(f"{attention}.q_proj", heads * dim, hidden), query_norm),
                (self.linear(f"{attention}.k_proj", kv_heads * dim, hidden), Norm.rms(f"{attention}.k_norm", dim, eps)),
                (self.linear(f"{attention}.v_proj", kv_heads * dim, hidden), Norm.unweighted(dim, eps)),
            ),
            qkv_columns=(*(range(start, start + dim // 4) for start in rotated), *values),
            heads=heads,
            output=self.linear(f"{attention}.o_proj", hidden, heads * dim),
            mlp=(
                self.linear(f"{name}.mlp.gate_proj", inner, hidden),
                self.linear(f"{name}.mlp.up_proj", inner, hidden),
                self.linear(f"{name}.mlp.down_proj", hidden, inner),
            ),
            activation=config.activation("hidden_activation"),
        )

    def linear(self, name: str, outputs: int, inputs: int) -> _Linear:
        bounds = Vector(tuple((f"{name}.{bound}", 1) for bound in _BOUNDS), shape=())
        is_clipped = self.vision_config.get("use_clipped_linears")
        return _Linear(Matrix.of({f"{name}.linear": outputs}, inputs), bounds if is_clipped else None)

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        budget = options.get("max_soft_tokens", processor.max_soft_tokens)
        return {"max_soft_tokens": int(checks.one_of("max_soft_tokens", budget, _TOKEN_BUDGETS))}

    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> list[str | Pixels]:
        patch, pool = map(self.vision_config.size, ("patch_size", "pooling_kernel_size"))
        patches = patches_of(process(side=patch * pool)["pixel_values"][0], patch)
        rows, columns = patches.shape[:2]
        pixels = Pixels(patches.reshape(rows, columns, 3, patch, patch), (rows // pool, columns // pool))
        return ["<|image>", pixels, "<image|>"]
