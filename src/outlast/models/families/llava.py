"""LLaVA 1.5: the features of an inner CLIP layer, projected by a small MLP."""

import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.models.decoder import Decoder
from outlast.models.layers.blocks import Mlp, mlp_of
from outlast.models.layers.encoder import EncoderLayer, encode, patches_of
from outlast.models.vision import Pixels, VisionFamily


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    patch_size: int
    patch_embedding: Matrix
    class_embedding: Matrix  # a matrix with one input, which is 1 only for the class token's row
    position_embedding: Matrix
    first_norm: Norm
    layers: tuple[EncoderLayer, ...]
    first_kept: int
    projector: Mlp

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        numbers = np.arange(self.position_embedding.outputs, dtype=np.int32)
        patches = np.pad(patches_of(pixels, self.patch_size).reshape(len(numbers) - 1, -1), ((1, 0), (0, 0)))
        x = ops.linear(ops.array(patches), self.patch_embedding)
        ops.add(x, ops.linear(ops.array(np.eye(len(numbers), 1, dtype=np.float32)), self.class_embedding))
        x = ops.add_norm(x, ops.embed(self.position_embedding, numbers), self.first_norm)
        yield from encode(ops, self.layers, x, len(numbers))
        return self.projector(ops, ops.gather(x, numbers[self.first_kept :]))


class Llava(VisionFamily):
    vision_defaults = {
        "model_type": "clip_vision_model",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 32,
        "hidden_act": "quick_gelu",
        "layer_norm_eps": 1e-5,
    }

    def describe(self) -> Decoder:
        name = re.escape(self.prefix_before("embeddings.patch_embedding."))
        later = range(self._layers_used(), self.vision_config.size("num_hidden_layers"))
        unused = ("post_layernorm", r"embeddings\.position_ids", *(rf"encoder\.layers\.{index}\." for index in later))
        return replace(super().describe(), unused_tensors=tuple(f"^{name}{part}" for part in unused))

    def tower(self) -> _VisionEncoder:
        config, name = self.vision_config, self.prefix_before("embeddings.patch_embedding.")
        checks.one_of("vision_config's model_type", config["model_type"], ("clip_vision_model",))
        hidden, patch, width = config.size("hidden_size"), config.size("patch_size"), self.text.hidden_size
        projector = f"{self.prefix_before('multi_modal_projector.')}multi_modal_projector"
        bias = bool(self.config.get("multimodal_projector_bias", True))
        activation = self.config.activation("projector_hidden_act", "gelu")
        return _VisionEncoder(
            patch_size=patch,
            patch_embedding=Matrix.of(
                {f"{name}embeddings.patch_embedding": hidden}, 3 * patch**2, input_shape=(3, patch, patch)
            ),
            class_embedding=Matrix(((f"{name}embeddings.class_embedding", hidden),), 1, input_shape=()),
            position_embedding=Matrix.of({f"{name}embeddings.position_embedding": self._patches() + 1}, hidden),
            first_norm=Norm.layer(f"{name}pre_layrnorm", hidden, config.number("layer_norm_eps")),
            layers=tuple(
                EncoderLayer.of_clip(f"{name}encoder.layers.{index}", config) for index in range(self._layers_used())
            ),
            first_kept=self._first_kept(),
            projector=mlp_of(projector, "linear_1 linear_2", (hidden, width, width), activation, bias),
        )

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        side = self.vision_config.size("image_size")
        return {"do_center_crop": True, "crop_size": {"height": side, "width": side}}

    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> list[Pixels]:
        return [Pixels(process()["pixel_values"][0], (1, self._patches() + 1 - self._first_kept()))]

    def _patches(self) -> int:
        return (self.vision_config.size("image_size") // self.vision_config.size("patch_size")) ** 2

    def _first_kept(self) -> int:
        """The first row of features to keep: by default 1, which drops the class token."""
        return int(self.config.get("vision_feature_select_strategy", "default") == "default")

    def _layers_used(self) -> int:
        layers, name = self.vision_config.size("num_hidden_layers"), "vision_feature_layer"
        return checks.integer(f"{name} in config.json", self.config.get(name, -2), -layers - 1, layers) % (layers + 1)
