"""Gemma 4's image processor. transformers 4 has none, and Gemma 4 Unified's needs torchvision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from outlast.models.config import read_json


@dataclass(frozen=True)
class Gemma4ImageProcessor:
    """The fields have the names that they have in the checkpoint's config for it."""

    max_soft_tokens: int = 280
    resample: int = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = False
    image_mean: Sequence[float] = (0, 0, 0)
    image_std: Sequence[float] = (1, 1, 1)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{field.name: config[field.name] for field in fields(cls) if config.get(field.name) is not None})

    @classmethod
    def from_pretrained(cls, folder: Path) -> Self:
        nested = read_json(path).get("image_processor") if (path := folder / "processor_config.json").exists() else None
        return cls.from_dict(nested or read_json(folder / "preprocessor_config.json"))

    def __call__(self, images: Sequence[Image.Image], *, side: int, max_soft_tokens: int, **_: Any) -> dict[str, Any]:
        """Scales each image to as many squares of `side` pixels as the budget allows, at about its aspect ratio."""
        values = []
        for image in images:
            scale = math.sqrt(max_soft_tokens * side**2 / (image.width * image.height))
            squares = [int(scale * length / side) for length in image.size]
            if not all(squares):  # it is one square thick
                longer = min(max(image.size) // min(image.size), max_soft_tokens)
                squares = [longer if count else 1 for count in squares]
            resized = image.resize((squares[0] * side, squares[1] * side), self.resample)
            values.append(np.moveaxis(np.asarray(resized), -1, 0))
        return {"pixel_values": values}
