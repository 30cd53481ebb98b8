"""NVIDIA's ModelOpt, whose settings are in config.json, or under "quantization" in hf_quant_config.json."""

from collections import Counter

from outlast.backends.weights import NVFP4, Quantized
from outlast.common import checks
from outlast.models.loading.quantized.fp8 import Block, fp8_format, fp8_or_nvfp4
from outlast.models.loading.quantized.module import Method, QuantizedModule, Settings, StoredModule, refuse

_BLOCK = Block(128, 128)
_ALGORITHMS = (
    dict.fromkeys(("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN"), fp8_format())
    | dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), fp8_format(_BLOCK))
    | dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4)
)


class ModelOpt(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._formats: Counter[Quantized] = Counter()
        for part in (settings, checks.mapping("quantization in hf_quant_config.json", settings.get("quantization"))):
            layers = checks.mapping("quantized_layers", part.get("quantized_layers"))
            for scheme in (part, *(checks.mapping(name, layer) for name, layer in layers.items())):
                self._count(scheme)

    def _count(self, scheme: Settings) -> None:
        if encoding := scheme.get("weight_scale_encoding"):
            refuse(f"scales in the {encoding} encoding")
        algorithm = str(scheme.get("quant_algo") or "").upper()
        if algorithm in ("", "MIXED_PRECISION"):  # only the KV cache is quantized, or each layer has its own scheme
            return
        quantized = _ALGORITHMS.get(algorithm) or refuse(f"ModelOpt's {algorithm}")
        if quantized != fp8_format() and (group := scheme.get("group_size")) not in (None, quantized.group):
            refuse(f"{algorithm} in groups of {group} inputs")
        self._formats[quantized] += 1

    def stated(self) -> Quantized | None:
        return max(self._formats, key=self._formats.__getitem__, default=None)

    def module(self, stored: StoredModule) -> QuantizedModule | None:
        return fp8_or_nvfp4(stored, [_BLOCK])
