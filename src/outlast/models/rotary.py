"""Rotary frequencies, from either spelling of a config."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.common.errors import InvalidInputError


def rotary_frequencies(config: Mapping[str, Any], head_dim: int) -> NDArray[np.float32]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta", 10000)
    frequencies = float(theta) ** (-np.arange(0, head_dim, 2) / head_dim)
    match rope.get("rope_type") or rope.get("type", "default"):
        case "default":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            frequencies *= kept + (1 - kept) / rope["factor"]
        case other:
            raise InvalidInputError(
                f"The model uses {other!r} rotary scaling. Outlast supports default, linear and llama3.", "model"
            )
    return frequencies.astype(np.float32)
