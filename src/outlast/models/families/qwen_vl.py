"""Qwen2-VL and Qwen2.5-VL: an image keeps its aspect ratio, and its tokens get M-RoPE positions."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from outlast.backends.batch import Floats, Indices
from outlast.backends.protocol import Array, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.models.decoder import Tower
from outlast.models.families.qwen import Qwen2
from outlast.models.family import Family
from outlast.models.layers.blocks import Mlp, mlp_of
from outlast.models.layers.encoder import EncoderLayer, encode
from outlast.models.vision import Pixels, VisionFamily

EPS = 1e-6
_MAX_PIXELS = 1 << 24
_BOUNDS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # two names for each


def patch_positions(pixels: Floats) -> Indices:
    """`pixels` is [token's row, token's column, patch's row in it, patch's column, channels, height, width]."""
    row, column, inner_row, inner_column = np.indices(pixels.shape[:4], np.int32).reshape(4, -1)
    merge = pixels.shape[2]
    return np.stack([0 * row, row * merge + inner_row, column * merge + inner_column], axis=1)


def as_video(pixels: Floats, frames: int) -> Floats:
    """Flattens each patch into a row, repeating the image as the frames of a video."""
    patches = math.prod(pixels.shape[:4])
    return pixels.reshape(patches, 3, 1, -1).repeat(frames, axis=2).reshape(patches, -1)


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    frames: int
    patch_embedding: Matrix
    rotary: Rotary
    window: int  # the side of a square of tokens
    layers: tuple[EncoderLayer, ...]
    merger_norm: Norm
    merger: Mlp

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        (rows, columns, merge), positions = pixels.shape[:3], patch_positions(pixels)
        _, window_row, window_column = (positions // (merge * self.window)).T
        windows = window_row * columns + window_column
        order = np.argsort(windows, kind="stable")  # so that each window is a run of rows
        x = ops.linear(ops.array(as_video(pixels, self.frames)[order]), self.patch_embedding)
        angles = ops.rotary_angles(positions[order], self.rotary)
        yield from encode(ops, self.layers, x, len(order), angles, np.unique(windows, return_counts=True)[1].tolist())
        by_token = np.argsort(order).astype(np.int32).reshape(rows * columns, -1)
        return self.merger(ops, ops.gather(ops.add_norm(x, None, self.merger_norm), by_token))


class _Text(Qwen2):
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80, "mrope_section": [16, 24, 24]}


class Qwen2Vl(VisionFamily):
    text_family: ClassVar[type[Family]] = _Text
    vision_defaults = {
        "depth": 32,
        "embed_dim": 1280,
        "mlp_ratio": 4,
        "num_heads": 16,
        "hidden_act": "quick_gelu",
        "patch_size": 14,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "window_size": 112,
    }
    image_options = ("min_pixels", "max_pixels", "size")
    image_processor = "Qwen2VLImageProcessor"  # early Qwen2.5-VL checkpoints name one that no longer exists
    placeholder_text = "<|vision_start|>{}<|vision_end|>"

    def tower(self) -> Tower:
        config, name = self.vision_config, self.prefix_before("patch_embed.")
        patch, merge = map(config.size, ("patch_size", "spatial_merge_size"))
        merged = self.width() * merge**2
        return _VisionEncoder(
            frames=config.size("temporal_patch_size"),
            patch_embedding=self.patch_embedding(name, bias=False),
            rotary=self.rotary(),
            window=max(config.size("window_size") // patch // merge, 1),
            layers=tuple(self.layer(f"{name}blocks.{index}", index) for index in range(config.size("depth"))),
            merger_norm=self.norm(f"{name}merger.ln_q"),
            merger=mlp_of(f"{name}merger.mlp", "0 2", (merged, merged, self.text.hidden_size), "gelu"),
        )

    def patch_embedding(self, prefix: str, *, bias: bool) -> Matrix:
        patch, frames = map(self.vision_config.size, ("patch_size", "temporal_patch_size"))
        modules, shape = {f"{prefix}patch_embed.proj": self.width()}, (3, frames, patch, patch)
        return Matrix.of(modules, 3 * frames * patch**2, bias, input_shape=shape)

    def rotary(self) -> Rotary:
        pairs = self.width() // self.vision_config.size("num_heads") // 4
        frequencies = (self.vision_config.number("rope_theta", 10000) ** -(np.arange(pairs) / pairs)).tolist()
        return Rotary(tuple(2 * frequencies), (1,) * pairs + (2,) * pairs)

    def layer(self, name: str, index: int) -> EncoderLayer:
        return EncoderLayer(
            attention_norm=self.norm(f"{name}.norm1"),
            qkv=Matrix.of({f"{name}.attn.qkv": 3 * self.width()}, self.width(), bias=True),
            heads=self.vision_config.size("num_heads"),
            output=Matrix.of({f"{name}.attn.proj": self.width()}, self.width(), bias=True),
            mlp_norm=self.norm(f"{name}.norm2"),
            mlp=self.mlp(f"{name}.mlp"),
            windowed=self.is_windowed(index),
        )

    def width(self) -> int:
        return self.vision_config.size("embed_dim")

    def norm(self, name: str) -> Norm:
        return Norm.layer(name, self.width(), EPS)

    def mlp(self, name: str) -> Mlp:
        sizes = self.width(), int(self.width() * self.vision_config.number("mlp_ratio")), self.width()
        return mlp_of(name, "fc1 fc2", sizes, self.vision_config.activation("hidden_act"))

    def is_windowed(self, index: int) -> bool:
        return False

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        size = checks.mapping("size", options.get("size"))
        given = {_BOUNDS.get(checks.one_of("size", key, (*_BOUNDS, *_BOUNDS.values())), key): size[key] for key in size}
        given |= options
        least, most = (
            checks.integer(name, given.get(name, min(processor.size[edge], _MAX_PIXELS)), 1, _MAX_PIXELS)
            for edge, name in _BOUNDS.items()
        )
        if least > most and "min_pixels" in given:
            checks.refuse("min_pixels", f"at most max_pixels ({most:,})", least)
        return {"size": {"shortest_edge": min(least, most), "longest_edge": most}}

    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> list[Pixels]:
        patch, merge = map(self.vision_config.size, ("patch_size", "spatial_merge_size"))
        result = process(patch_size=patch, merge_size=merge, temporal_patch_size=1)
        rows, columns = (int(patches) // merge for patches in result["image_grid_thw"][0][1:])
        values = np.asarray(result["pixel_values"]).reshape(rows, columns, merge, merge, 3, patch, patch)
        return [Pixels(values, (rows, columns))]


class Qwen25Vl(Qwen2Vl):
    vision_defaults = Qwen2Vl.vision_defaults | {"hidden_act": "silu", "fullatt_block_indexes": [7, 15, 23, 31]}

    def width(self) -> int:
        return self.vision_config.size("hidden_size")

    def norm(self, name: str) -> Norm:
        return Norm.rms(name, self.width(), EPS)

    def mlp(self, name: str) -> Mlp:
        sizes = self.width(), self.vision_config.size("intermediate_size"), self.width()
        return mlp_of(name, "gate_proj up_proj down_proj", sizes, self.vision_config.activation("hidden_act"))

    def is_windowed(self, index: int) -> bool:
        return index not in self.vision_config["fullatt_block_indexes"]
