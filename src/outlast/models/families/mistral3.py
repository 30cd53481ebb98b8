"""Mistral 3 with images: Pixtral's encoder for any aspect ratio, whose patches are merged in squares."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.models.layers.blocks import Mlp, mlp_of
from outlast.models.layers.encoder import EncoderLayer, encode, patches_of
from outlast.models.vision import Pixels, VisionFamily, longest_edge

_EPS = 1e-5  # of the encoder's norms, which the config does not state
_SHORTEST_EDGE = 224  # below this, the narrowest image would shrink to nothing


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    patch_size: int
    patch_embedding: Matrix
    first_norm: Norm
    rotary: Rotary
    layers: tuple[EncoderLayer, ...]
    merge: int
    merger_norm: Norm
    merger: Matrix
    projector: Mlp
    token_embedding: Matrix
    break_token_id: int

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        """A tile is one run of tokens, so the features include the break token's embedding between their rows."""
        patches = patches_of(pixels, self.patch_size)
        row, column = np.indices(patches.shape[:2], np.int32).reshape(2, -1)
        x = ops.linear(ops.array(patches.reshape(len(row), -1)), self.patch_embedding)
        x = ops.add_norm(x, None, self.first_norm)
        angles = ops.rotary_angles(np.stack([0 * row, row, column], axis=1), self.rotary)
        yield from encode(ops, self.layers, x, len(row), angles)
        rows, columns = len(patches) // self.merge, patches.shape[1] // self.merge
        squares = ops.values(ops.add_norm(x, None, self.merger_norm)).reshape(rows, self.merge, columns, self.merge, -1)
        merged = ops.linear(ops.array(squares.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)), self.merger)
        features = ops.values(self.projector(ops, merged)).reshape(rows, columns, -1)
        breaks = ops.values(ops.embed(self.token_embedding, np.full(rows, self.break_token_id, np.int32)))
        return ops.array(np.hstack([features, breaks[:, None]]).reshape(rows * (columns + 1), -1)[:-1])


class Mistral3(VisionFamily):
    vision_defaults = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
        "rope_theta": 10000,
    }
    image_options = ("size",)
    image_processor = "PixtralImageProcessor"
    tower_part = "vision_tower."

    def assumed_tokens(self) -> dict[str, int]:
        return {"[IMG_BREAK]": self._break_token_id()}

    def tower(self) -> _VisionEncoder:
        config, name, text = self.vision_config, self.prefix_before("patch_conv."), self.text
        hidden, patch, layers = map(config.size, ("hidden_size", "patch_size", "num_hidden_layers"))
        checks.one_of("vision_feature_layer in config.json", self.config.get("vision_feature_layer", -1), (-1, layers))
        if (dim := hidden // config.size("num_attention_heads")) % 4:
            checks.refuse("vision_config", "heads of 4n dimensions", dim)
        # Rows and columns take the frequencies in turn.
        frequencies = (config.number("rope_theta") ** -(np.arange(0, dim, 2) / dim)).tolist()
        projector, width = f"{self.prefix_before('multi_modal_projector.')}multi_modal_projector", text.hidden_size
        activation = self.config.activation("projector_hidden_act", "gelu")
        bias = bool(self.config.get("multimodal_projector_bias"))
        return _VisionEncoder(
            patch_size=patch,
            patch_embedding=Matrix.of({f"{name}patch_conv": hidden}, 3 * patch**2, input_shape=(3, patch, patch)),
            first_norm=Norm.rms(f"{name}ln_pre", hidden, _EPS),
            rotary=Rotary((*frequencies[::2], *frequencies[1::2]), (1,) * (dim // 4) + (2,) * (dim // 4)),
            layers=tuple(self.layer(f"{name}transformer.layers.{index}") for index in range(layers)),
            merge=self._merge(),
            merger_norm=text.norm(f"{projector}.norm", hidden),
            merger=Matrix.of({f"{projector}.patch_merger.merging_layer": hidden}, hidden * self._merge() ** 2),
            projector=mlp_of(projector, "linear_1 linear_2", (hidden, width, width), activation, bias),
            token_embedding=text.embedding(f"{text.prefix()}embed_tokens"),
            break_token_id=self._break_token_id(),
        )

    def layer(self, name: str) -> EncoderLayer:
        config = self.vision_config
        hidden, inner, activation = (
            config.size("hidden_size"),
            config.size("intermediate_size"),
            config.activation("hidden_act"),
        )
        return EncoderLayer(
            attention_norm=Norm.rms(f"{name}.attention_norm", hidden, _EPS),
            qkv=Matrix.of({f"{name}.attention.{part}_proj": hidden for part in "qkv"}, hidden),
            heads=config.size("num_attention_heads"),
            output=Matrix.of({f"{name}.attention.o_proj": hidden}, hidden),
            mlp_norm=Norm.rms(f"{name}.ffn_norm", hidden, _EPS),
            mlp=mlp_of(
                f"{name}.feed_forward", "gate_proj up_proj down_proj", (hidden, inner, hidden), activation, False
            ),
        )

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        if "size" not in options:
            return {}
        most = max(self.vision_config.size("image_size"), _SHORTEST_EDGE)
        return {"size": longest_edge(options["size"], _SHORTEST_EDGE, most)}

    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> list[str | Pixels]:
        side = self.vision_config.size("patch_size") * self._merge()
        values = process(patch_size={"height": side, "width": side})["pixel_values"][0]
        rows, columns = (size // side for size in values.shape[1:])
        token_ids = (([self.placeholder_id] * columns + [self._break_token_id()]) * rows)[:-1]
        return [Pixels(values, (1, len(token_ids)), token_ids), "[IMG_END]"]

    def _merge(self) -> int:
        return self.config.size("spatial_merge_size", 2)

    def _break_token_id(self) -> int:
        """Published configs lack it. The default is its id in Mistral's Tekken vocabulary."""
        token_id = self.token_id("image_break_token", 12)
        return checks.integer(
            "image_break_token_id in config.json", token_id, 0, self.text.config.size("vocab_size") - 1
        )
