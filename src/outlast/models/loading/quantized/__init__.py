"""Reads quantized safetensors checkpoints, with a file for each format.

A module's format is inferred from its tensors, so the configs' module name patterns need no matching. Packed values
fill their bytes and words from the low bits up.
"""

from collections.abc import Mapping
from typing import Any

from outlast.backends.weights import Quantized
from outlast.models.loading.quantized.awq import Awq
from outlast.models.loading.quantized.compressed_tensors import CompressedTensors
from outlast.models.loading.quantized.fp8 import Fp8
from outlast.models.loading.quantized.gptq import Gptq
from outlast.models.loading.quantized.modelopt import ModelOpt
from outlast.models.loading.quantized.module import Method, Settings, refuse
from outlast.models.loading.quantized.mxfp4 import Mxfp4

FORMATS: dict[str, type[Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "modelopt": ModelOpt,
}
_ALIASES = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt"}


def format_name(config: Mapping[str, Any]) -> str | None:
    """Returns the checkpoint's key in FORMATS, "gguf", or None if it is not quantized. Other methods are refused."""
    method_of(config)
    return _name_in(config.get("quantization_config"))


def method_of(config: Mapping[str, Any]) -> Method | None:
    """Returns None for GGUF too, since each of its tensors names its own type."""
    name = _name_in(settings := config.get("quantization_config") or {})
    if name is None or name == "gguf":
        return None
    return (FORMATS.get(name) or refuse(name))(settings)


def stated_format(config: Mapping[str, Any]) -> Quantized | None:
    """The format that the config states, for dummy weights. Its group may be longer than a row."""
    method = method_of(config)
    return method.stated() if method else None


def _name_in(settings: Settings | None) -> str | None:
    if not settings:
        return None
    if "quant_method" not in settings:  # which older versions of ModelOpt leave out
        return "modelopt" if "quant_algo" in settings else refuse("a method that its config does not name")
    name = str(settings["quant_method"]).lower()
    return _ALIASES.get(name, name)
