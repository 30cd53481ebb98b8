"""Gemma 3 with images: a SigLIP encoder, whose patches are average-pooled in squares."""

import functools
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, TowerOps
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.models.decoder import Decoder
from outlast.models.families.gemma import Gemma3
from outlast.models.layers.blocks import Attention
from outlast.models.layers.encoder import Siglip
from outlast.models.vision import Pixels, VisionFamily

_CROPS = {"pan_and_scan_min_crop_size": (256, 1 << 16), "pan_and_scan_max_num_crops": (4, 64)}  # usual and most
_CROP_RATIO = "pan_and_scan_min_ratio_to_activate"


@dataclass(frozen=True, kw_only=True)
class _VisionEncoder:
    siglip: Siglip
    side: int  # in tokens
    norm: Norm
    projection: Matrix

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        patches, pool = ops.values((yield from self.siglip(ops, pixels))), self.siglip.side // self.side
        pooled = patches.reshape(self.side, pool, self.side, pool, -1).mean((1, 3)).reshape(self.side**2, -1)
        return ops.linear(ops.add_norm(ops.array(pooled), None, self.norm), self.projection)


class Gemma3Vision(VisionFamily):
    text_family = Gemma3
    vision_defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    image_options = ("do_pan_and_scan", *_CROPS, _CROP_RATIO)
    image_processor = "Gemma3ImageProcessor"
    needs_processor_config = False
    tower_part = "vision_tower."

    @functools.cached_property
    def placeholder_id(self) -> int:
        return self.token_id("boi_token", 255999)

    @property
    def feature_token_id(self) -> int:
        own = self.token_id("image_token", 262144)  # which many GGUF files cut off
        return own if own < self.text.config.size("vocab_size") else self.placeholder_id

    def describe(self) -> Decoder:
        model = super().describe()
        layers = (
            replace(layer, attention=replace(layer.attention, is_bidirectional=True))
            for layer in model.layers
            if isinstance(layer.attention, Attention)
        )
        pooling_head = r"\bvision_tower\.(vision_model\.)?head\."
        unused = model.unused_tensors if self.source.is_text_only else (pooling_head,)
        return replace(model, layers=tuple(layers), usual_tile_tokens=self._side() ** 2, unused_tensors=unused)

    def tower(self) -> _VisionEncoder:
        config, name = self.vision_config, f"{self.prefix_before('multi_modal_projector.')}multi_modal_projector"
        siglip, hidden = (
            Siglip.of(self.prefix_before("embeddings.patch_embedding."), config),
            config.size("hidden_size"),
        )
        if siglip.side % self._side():
            checks.refuse("mm_tokens_per_image in config.json", "a square that divides the patches", self._side() ** 2)
        return _VisionEncoder(
            siglip=siglip,
            side=self._side(),
            norm=Norm.rms(f"{name}.mm_soft_emb_norm", hidden, config.number("layer_norm_eps"), plus=1),
            projection=Matrix(
                ((f"{name}.mm_input_projection_weight", self.text.hidden_size),), hidden, transposed=True
            ),
        )

    def processor_arguments(self, options: Mapping[str, Any], processor: Any) -> dict[str, Any]:
        side = self.vision_config.size("image_size")
        return {
            "size": {"height": side, "width": side},
            "do_pan_and_scan": bool(
                checks.one_of("do_pan_and_scan", options.get("do_pan_and_scan", False), (True, False))
            ),
            **{name: checks.integer(name, options.get(name, usual), 1, most) for name, (usual, most) in _CROPS.items()},
            _CROP_RATIO: checks.number(_CROP_RATIO, options.get(_CROP_RATIO, 1.2), 1),
        }

    def lay_out(self, process: Callable[..., Mapping[str, Any]]) -> list[str | Pixels]:
        """With pan and scan, crops follow the image, between the words that the model was trained on."""
        whole, *crops = process()["pixel_values"]

        def framed(before: str, values: Any) -> list[str | Pixels]:
            return [f"{before}\n\n<start_of_image>", Pixels(values, (self._side(),) * 2), "<end_of_image>\n\n"]

        pieces = framed("Here is the original image " if crops else "", whole)
        for number, crop in enumerate(crops):
            pieces += framed(" " if number else " and here are some crops to help you see better ", crop)
        return pieces

    def _side(self) -> int:
        return math.isqrt(self.config.size("mm_tokens_per_image", 256))
