"""Qwen3-VL, and Qwen3.5 with images: Qwen2-VL's layout, with learned position embeddings and DeepStack features."""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.models.decoder import Decoder, Tower
from outlast.models.families.qwen import Qwen3, Qwen3Moe
from outlast.models.families.qwen3_5 import Qwen35MoeText, Qwen35Text
from outlast.models.families.qwen_vl import EPS, Qwen2Vl, as_video, patch_positions
from outlast.models.family import Family
from outlast.models.layers.blocks import Mlp, mlp_of
from outlast.models.layers.encoder import EncoderLayer, encode


def _interpolation(size: int, side: int) -> Floats:
    """The [size, side] weights that linearly interpolate `side` points to `size`, with aligned corners."""
    places = np.linspace(0, side - 1, size)[:, None]
    return np.maximum(1 - abs(places - np.arange(side)), 0).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    frames: int
    patch_embedding: Matrix
    position_embedding: Matrix
    rotary: Rotary
    layers: tuple[EncoderLayer, ...]
    merger: tuple[Norm, Mlp]
    early_mergers: dict[int, int]  # by layer, an index into `deep_mergers`
    deep_mergers: tuple[tuple[Norm, Mlp], ...]

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        (rows, columns, merge), positions = pixels.shape[:3], patch_positions(pixels)
        _, row, column = positions.T
        x = ops.linear(ops.array(as_video(pixels, self.frames)), self.patch_embedding)
        ops.add(x, ops.array(self._stretched_positions(ops, rows * merge, columns * merge)[row, column]))
        angles = ops.rotary_angles(positions, self.rotary)
        by_token = np.arange(len(row), dtype=np.int32).reshape(rows * columns, -1)

        def merged(norm: Norm, mlp: Mlp) -> Array:
            return mlp(ops, ops.add_norm(ops.gather(x, by_token), None, norm))

        early = []
        for index, layer in enumerate(self.layers):
            yield from encode(ops, [layer], x, len(row), angles)
            if index in self.early_mergers:
                early.append(merged(*self.deep_mergers[self.early_mergers[index]]))
        return ops.join([merged(*self.merger), *early])

    def _stretched_positions(self, ops: TowerOps[Array], rows: int, columns: int) -> Floats:
        side = math.isqrt(self.position_embedding.outputs)
        table = ops.values(ops.embed(self.position_embedding, np.arange(side**2, dtype=np.int32)))
        by_row = (_interpolation(rows, side) @ table.reshape(side, -1)).reshape(rows, side, -1)
        return _interpolation(columns, side) @ by_row


class _Text(Qwen3):
    defaults = {
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    }


class _MoeText(Qwen3Moe, _Text):
    defaults = {"norm_topk_prob": True}


class Qwen3Vl(Qwen2Vl):
    text_family: ClassVar[type[Family]] = _Text
    vision_defaults = Qwen2Vl.vision_defaults | {
        "depth": 27,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    tower_part = "visual."

    def describe(self) -> Decoder:
        return replace(super().describe(), tower_depth=1 + len(self.early_layers()))

    def early_layers(self) -> dict[int, int]:
        listed = enumerate(self.vision_config["deepstack_visual_indexes"])
        return {layer: place for place, layer in listed if layer < self.vision_config.size("depth")}

    def tower(self) -> Tower:
        config, name, early = self.vision_config, self.prefix_before("patch_embed."), self.early_layers()
        merged = self.width() * config.size("spatial_merge_size") ** 2

        def merger(module: str, normed: int) -> tuple[Norm, Mlp]:
            mlp = mlp_of(module, "linear_fc1 linear_fc2", (merged, merged, self.text.hidden_size), "gelu")
            return Norm.layer(f"{module}.norm", normed, EPS), mlp

        return _VisionEncoder(
            frames=config.size("temporal_patch_size"),
            patch_embedding=self.patch_embedding(name, bias=True),
            position_embedding=Matrix.of({f"{name}pos_embed": config.size("num_position_embeddings")}, self.width()),
            rotary=self.rotary(),
            layers=tuple(self.layer(f"{name}blocks.{index}", index) for index in range(config.size("depth"))),
            merger=merger(f"{name}merger", self.width()),
            early_mergers=early,
            deep_mergers=tuple(merger(f"{name}deepstack_merger_list.{at}", merged) for at in range(len(early))),
        )

    def width(self) -> int:
        return self.vision_config.size("hidden_size")

    def mlp(self, name: str) -> Mlp:
        sizes = self.width(), self.vision_config.size("intermediate_size"), self.width()
        return mlp_of(name, "linear_fc1 linear_fc2", sizes, self.vision_config.activation("hidden_act"))


class Qwen3VlMoe(Qwen3Vl):
    text_family = _MoeText


class Qwen35(Qwen3Vl):
    text_family = Qwen35Text

    def early_layers(self) -> dict[int, int]:
        return {}


class Qwen35Moe(Qwen35):
    text_family = Qwen35MoeText
