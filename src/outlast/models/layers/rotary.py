"""RoPE frequencies, and the context length that RoPE scaling gives a model."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.backends.protocol import Rotary
from outlast.common.errors import InvalidInputError
from outlast.models.config import Config


def _scaling(config: Config) -> tuple[str, Config]:
    scaling = config.section("rope_scaling")
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    return "longrope" if "long_factor" in scaling else kind, scaling  # Phi-3 has called it su and yarn


def _original_length(config: Config, scaling: Config) -> int:
    name = "original_max_position_embeddings"
    return config.size(name, scaling.size(name, config.size("max_position_embeddings")))


def context_length(config: Config) -> int:
    """The context length after scaling. Configs with linear or YaRN scaling often state the unscaled length."""
    (kind, scaling), stated = _scaling(config), config.size("max_position_embeddings")
    if kind == "linear":
        return int(stated * scaling.number("factor"))
    if kind == "yarn":
        return max(stated, int(_original_length(config, scaling) * scaling.number("factor", 1)))
    return stated


def rotary_of(config: Config, head_dim: int, max_model_len: int) -> Rotary:
    kind, scaling = _scaling(config)
    share = config.number("partial_rotary_factor", scaling.number("partial_rotary_factor", 1))
    rotary_dim, theta = int(head_dim * share), config.number("rope_theta", 10000)
    dim = head_dim if kind == "proportional" else rotary_dim
    if dim % 2 or not 0 < dim <= head_dim:
        raise InvalidInputError(f"config.json has {dim} RoPE dimensions, which must pair up within a head.", "model")
    frequencies, amplitude = theta ** (-np.arange(0, dim, 2) / dim), 1.0
    short_context, long_frequencies = 0, frequencies[:0]
    match kind:
        case "default" | "mrope":
            pass
        case "dynamic":  # it scales only past the stated length
            if max_model_len > (stated := config.size("max_position_embeddings")):
                raise InvalidInputError(
                    f"max_model_len is {max_model_len}, and past {stated} tokens the model's dynamic RoPE scaling "
                    "changes with every token, which Outlast does not support: lower it, or use yarn.",
                    "max_model_len",
                )
        case "linear":
            frequencies /= scaling.number("factor")
        case "proportional":
            frequencies *= (np.arange(dim // 2) < rotary_dim // 2) / scaling.number("factor", 1)
        case "llama3":
            rotations = _original_length(config, scaling) * frequencies / (2 * math.pi)
            kept = np.interp(rotations, [scaling.number("low_freq_factor"), scaling.number("high_freq_factor")], [0, 1])
            frequencies *= kept + (1 - kept) / scaling.number("factor")
        case "yarn":
            factors, amplitude = _yarn(config, scaling, dim, theta)
            frequencies *= factors
        case "longrope":
            original, amplitude = _longrope(config, scaling)
            if max_model_len > original:
                short_context, long_frequencies = original, frequencies / scaling["long_factor"]
            frequencies /= scaling["short_factor"]
        case _:
            raise InvalidInputError(
                f"The model uses {kind!r} RoPE scaling, and Outlast has only linear, llama3, yarn, longrope and "
                "proportional: set one of those with rope_scaling.",
                "model",
            )
    axes = _axes(config.new_child(scaling), dim // 2)
    return Rotary(tuple(frequencies.tolist()), axes, amplitude, short_context, tuple(long_frequencies.tolist()))


def _axes(config: Config, pairs: int) -> tuple[int, ...]:
    sections = config.get("mrope_section") or [pairs]
    if config.get("mrope_interleaved"):
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
    if sum(sections) != pairs or len(sections) > 3:
        raise InvalidInputError(f"mrope_section in config.json must split {pairs} pairs in three.", "model")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def _yarn(config: Config, scaling: Config, dim: int, theta: float) -> tuple[NDArray[Any], float]:
    original = _original_length(config, scaling)
    factor = scaling.number("factor", config.size("max_position_embeddings") / original)

    def correction_dim(rotations: float) -> float:
        return dim * math.log(original / (rotations * 2 * math.pi)) / (2 * math.log(theta))

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = correction_dim(scaling.number("beta_fast", 32)), correction_dim(scaling.number("beta_slow", 1))
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    scaled = np.clip((np.arange(dim // 2) - low) / (high - low or 0.001), 0, 1)
    weights = scaling.number("mscale", 0), scaling.number("mscale_all_dim", 0)
    amplitude = mscale(weights[0]) / mscale(weights[1]) if all(weights) else mscale(1)
    amplitude *= scaling.number("attn_factor", 1)  # with which DeepSeek-R1-0528-Qwen3-8B cancels that
    return 1 - scaled + scaled / factor, scaling.number("attention_factor", amplitude)


def _longrope(config: Config, scaling: Config) -> tuple[int, float]:
    """Returns the longest sequence that uses the short factors, and the attention factor."""
    original = _original_length(config, scaling)
    factor = scaling.number("factor", config.size("max_position_embeddings") / original)
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return original, scaling.number("attention_factor", amplitude)
