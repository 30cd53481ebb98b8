"""Idefics3 and SmolVLM: a SigLIP encoder on square tiles, whose neighbouring patches are merged (pixel shuffle)."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.models.layers.encoder import EncoderLayer, encode, patches_of
from outlast.models.vision import Pixels, VisionFamily

_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    patch_size: int
    patch_embedding: Matrix
    position_embedding: Matrix
    layers: tuple[EncoderLayer, ...]
    final_norm: Norm
    merge: int
    projection: Matrix

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        patches = patches_of(pixels, self.patch_size)
        side, numbers = len(patches) // self.merge, np.arange(self.position_embedding.outputs, dtype=np.int32)
        x = ops.linear(ops.array(patches.reshape(len(numbers), -1)), self.patch_embedding)
        ops.add(x, ops.embed(self.position_embedding, numbers))
        yield from encode(ops, self.layers, x, len(numbers))
        neighbours = numbers.reshape(side, self.merge, side, self.merge).swapaxes(1, 2).reshape(side**2, -1)
        return ops.linear(ops.gather(ops.add_norm(x, None, self.final_norm), neighbours.copy()), self.projection)


class Idefics3(VisionFamily):
    vision_defaults = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    image_options = ("do_image_splitting", "size")

    def tower(self) -> _VisionEncoder:
        config, name = self.vision_config, self.prefix_before("embeddings.patch_embedding.")
        hidden, patch = map(config.size, ("hidden_size", "patch_size"))
        merge = self.config.size("scale_factor", 2)
        projection = f"{self.prefix_before('modality_projection.')}modality_projection.proj"
        return _VisionEncoder(
            patch_size=patch,
            patch_embedding=Matrix.of(
                {f"{name}embeddings.patch_embedding": hidden}, 3 * patch**2, bias=True, input_shape=(3, patch, patch)
            ),
            position_embedding=Matrix.of(
                {f"{name}embeddings.position_embedding": (config.size("image_size") // patch) ** 2}, hidden
            ),
            layers=tuple(
                EncoderLayer.of_clip(f"{name}encoder.layers.{index}", config)
                for index in range(config.size("num_hidden_layers"))
            ),
            final_norm=Norm.layer(f"{name}post_layernorm", hidden, config.number("layer_norm_eps")),
            merge=merge,
            projection=Matrix.of({projection: self.text.hidden_size}, hidden * merge**2),
        )

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = {"max_image_size": {"longest_edge": self.vision_config.size("image_size")}}
        if "do_image_splitting" in options:
            splits = checks.one_of("do_image_splitting", options["do_image_splitting"], (True, False))
            arguments["do_image_splitting"] = bool(splits)
        if "size" in options:
            size = checks.mapping("size", options["size"])
            if list(size) != ["longest_edge"]:
                checks.refuse("size", "an object with longest_edge alone", size)
            arguments["size"] = {"longest_edge": checks.integer("size.longest_edge", size["longest_edge"], 1, 4096)}
        return arguments

    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> list[str | Pixels]:
        result = process(return_row_col_info=True, do_pad=False)
        patches = self.vision_config.size("image_size") // self.vision_config.size("patch_size")
        side = patches // self.config.size("scale_factor", 2)
        tiles = (Pixels(values, (side, side)) for values in result["pixel_values"][0])
        rows, columns = int(result["rows"][0][0]), int(result["cols"][0][0])
        pieces: list[str | Pixels] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [f"{_BORDER}<row_{row}_col_{column}>", next(tiles)]
            pieces.append("\n\n" if row == rows else "\n")
        return [*pieces, f"{_BORDER}<global-img>", next(tiles), _BORDER]
