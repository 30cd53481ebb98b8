"""Idefics3 and SmolVLM: a SigLIP encoder on square tiles, whose neighbouring patches are merged (pixel shuffle)."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix
from outlast.common import checks
from outlast.models.layers.encoder import Siglip
from outlast.models.vision import Pixels, VisionFamily, longest_edge

_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    siglip: Siglip
    merge: int
    projection: Matrix

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        side, numbers = self.siglip.side // self.merge, np.arange(self.siglip.side**2, dtype=np.int32)
        neighbours = numbers.reshape(side, self.merge, side, self.merge).swapaxes(1, 2).reshape(side**2, -1)
        return ops.linear(ops.gather((yield from self.siglip(ops, pixels)), neighbours.copy()), self.projection)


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
        hidden, merge = self.vision_config.size("hidden_size"), self.config.size("scale_factor", 2)
        projection = f"{self.prefix_before('modality_projection.')}modality_projection.proj"
        return _VisionEncoder(
            siglip=Siglip.of(self.prefix_before("embeddings.patch_embedding."), self.vision_config),
            merge=merge,
            projection=Matrix.of({projection: self.text.hidden_size}, hidden * merge**2),
        )

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = {"max_image_size": {"longest_edge": self.vision_config.size("image_size")}}
        if "do_image_splitting" in options:
            splits = checks.one_of("do_image_splitting", options["do_image_splitting"], (True, False))
            arguments["do_image_splitting"] = bool(splits)
        if "size" in options:
            arguments["size"] = longest_edge(options["size"], 1, 4096)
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
