"""Reads the integers of GPTQ, AWQ, compressed-tensors and MXFP4 checkpoints.

Bit widths and group sizes are inferred from each module's tensors, so the configs' module name patterns need no
matching. Packed values fill 32-bit words from the low bits up.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Indices
from outlast.backends.weights import MXFP4, IntegerRows, Quantized
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.common.sizes import ceil_div, round_up
from outlast.models.loading.tensor_files import FLOAT_TYPES, TensorReader, check_tensor

Bytes: TypeAlias = NDArray[np.uint8]
Settings: TypeAlias = Mapping[str, Any]
ValuesOf: TypeAlias = Callable[[int, int], Bytes]  # takes the start and end of a range of outputs

STACK_SUFFIXES = ("", "_blocks", "_scales")  # of the tensors that hold a stack of matrices
_SLICE_ELEMENTS = 1 << 21
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _refuse(what: str) -> NoReturn:
    raise InvalidInputError(
        f"The checkpoint is quantized with {what}, which Outlast cannot read: use the model's 16-bit checkpoint, or "
        "one in MXFP4, or in GPTQ, AWQ or compressed-tensors with integers of 4 or 8 bits.",
        "model",
    )


def _unpack_along_rows(words: NDArray[Any], bits: int) -> Bytes:
    """Unpacks [n, m] words into [n, m * 32 / bits] values."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return pairs
    wide = pairs.astype("<u2")
    values: Bytes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return values


def _unpack_down_columns(words: NDArray[Any], bits: int, order: Sequence[int] | None = None) -> Bytes:
    """Unpacks [n, m] words into [n * 32 / bits, m] values. Field i of a word holds row `order[i]` of its run."""
    words = np.ascontiguousarray(words)
    values = np.empty((len(words), 32 // bits, words.shape[1]), np.uint8)
    for field, row in enumerate(order or range(32 // bits)):
        values[:, row] = words >> field * bits & 2**bits - 1
    return values.reshape(-1, words.shape[1])


class QuantizedModule(ABC):
    """One quantized linear module. The constructor checks its tensors' dtypes and shapes, and reads no file."""

    marker: ClassVar[str]  # the suffix of the tensor that identifies this format
    quantized: Quantized

    def __init__(
        self,
        settings: Settings,
        tensors: Mapping[str, StoredTensor],
        reader: TensorReader,
        module: str,
        outputs: int,
        inputs: int,
    ) -> None:
        self._settings, self._all_tensors, self._reader, self._module = settings, tensors, reader, module
        self.outputs, self.inputs = outputs, inputs
        self.tensors: dict[str, StoredTensor] = {}  # the checkpoint tensors that belong to this module
        self._group_index: StoredTensor | None = None
        self._describe()

    @staticmethod
    @abstractmethod
    def check_settings(settings: Settings) -> None: ...

    @staticmethod
    def stated(settings: Settings) -> tuple[Any, Any, Any]:
        """The bit width, group size and act-order that the config states, for dummy weights."""
        group = settings.get("group_size", settings.get("q_group_size", 128))
        return settings.get("bits", 4), group, settings.get("desc_act")

    @staticmethod
    def tensor_name(module: str, suffix: str) -> str:
        return f"{module}.{suffix}"

    @abstractmethod
    def _describe(self) -> None: ...

    @abstractmethod
    def _open(self) -> tuple[ValuesOf, Bytes, NDArray[np.float32]]:
        """Returns a reader of the values, and the zero points and scales as [outputs, groups]."""

    def rows(self) -> Iterator[tuple[int, IntegerRows]]:
        if not self.quantized.permuted and (self.input_order() != np.arange(self.inputs)).any():
            raise InvalidInputError(f"{self._module} is in act-order: set desc_act in the model's config.", "model")
        values_of, zeros, scales = self._open()
        step = round_up(ceil_div(_SLICE_ELEMENTS, self.inputs), 64)
        for start in range(0, self.outputs, step):
            end = min(start + step, self.outputs)
            values = values_of(start, end)[: end - start, : self.inputs]
            yield start, IntegerRows(values, zeros[start:end].copy(), scales[start:end].copy())

    def input_order(self) -> Indices:
        in_order = np.arange(self.inputs, dtype=np.int32)
        if self._group_index is None or ((groups := self._reader.stored(self._group_index)) == -1).all():
            return in_order
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order // self.quantized.group).any():
            _refuse(f"groups of unequal size (in {self._module})")
        return order

    def _find(self, suffix: str) -> StoredTensor | None:
        name = self.tensor_name(self._module, suffix)
        if tensor := self._all_tensors.get(name):
            self.tensors[name] = tensor
        return tensor

    def _need(self, suffix: str) -> StoredTensor:
        if tensor := self._find(suffix):
            return tensor
        raise InvalidInputError(
            f"The checkpoint lacks {self.tensor_name(self._module, suffix)}: download it again.", "model"
        )

    def _take(self, suffix: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        check_tensor(self.tensor_name(self._module, suffix), self._need(suffix), types, *shapes)
        return self._need(suffix)

    def _take_group_index(self, suffix: str) -> None:
        if self._find(suffix):
            self._group_index = self._take(suffix, ("I32", "I64"), (self.inputs,))

    def _bits_in(self, words: int) -> int:
        """Infers the bit width from the number of words that hold one output's weights."""
        bits = next((bits for bits in (4, 8) if ceil_div(self.inputs * bits, 32) == words), None)
        return bits or _refuse(f"{32 * words / self.inputs:.2g} bits (in {self._module})")

    def _group_size(self, groups: int, stated: Sequence[Any]) -> int:
        if groups <= 1:
            return self.inputs
        candidates = (size for size in (*stated, self.inputs // groups) if isinstance(size, int) and size > 0)
        size = next((size for size in candidates if ceil_div(self.inputs, size) == groups), None)
        if not size or size % 32:
            _refuse(f"groups of {size or 'an unstated number of'} inputs (in {self._module})")
        return size


class _Gptq(QuantizedModule):
    marker = "qweight"

    @staticmethod
    def check_settings(settings: Settings) -> None:
        if (bits := settings.get("bits", 4)) not in (4, 8):
            _refuse(f"{bits}-bit GPTQ")
        if (layout := _Gptq._layout(settings)) not in ("gptq", "gptq_v2"):
            _refuse(f"GPTQ in the {layout} format")
        if (word := settings.get("pack_dtype") or "int32") != "int32":
            _refuse(f"GPTQ in words of {word}")
        if rotation := settings.get("rotation"):  # the activations would have to be rotated too
            _refuse(f"a {rotation} rotation")

    @staticmethod
    def _layout(settings: Settings) -> str:
        default = "marlin" if settings.get("is_marlin_format") else "gptq"
        return str(settings.get("checkpoint_format") or settings.get("format") or default).lower()

    def _describe(self) -> None:
        words, groups = ((*self._need(suffix).shape, 0)[0] for suffix in ("qweight", "scales"))
        overrides = [each for each in (self._settings.get("dynamic") or {}).values() if isinstance(each, Mapping)]
        stated = [each.get("group_size") for each in (self._settings, *overrides)]
        bits, group = self._bits_in(words), self._group_size(groups, stated)
        self._words = self._take("qweight", ("I32",), (words, self.outputs))
        self._scales = self._take("scales", FLOAT_TYPES, (max(groups, 1), self.outputs))
        self._zeros = self._take("qzeros", ("I32",), (groups, ceil_div(self.outputs * bits, 32)))
        self._take_group_index("g_idx")
        act_order = any(each.get("desc_act") for each in (self._settings, *overrides))
        self.quantized = Quantized(bits, group, act_order and groups > 1)

    def _open(self) -> tuple[ValuesOf, Bytes, NDArray[np.float32]]:
        bits, words, stored = self.quantized.bits, self._reader.stored(self._words), self._reader.stored(self._zeros)
        # GPTQ v1 stores each zero point minus one, subtracted from the whole word, so a 0 borrows from its neighbour.
        if self._layout(self._settings) == "gptq":
            stored += np.int32(0x11111111 if bits == 4 else 0x01010101)
        zeros = _unpack_down_columns(stored.T, bits)
        return (
            lambda start, end: _unpack_along_rows(words[:, start:end].T, bits),
            zeros,
            self._reader.floats(self._scales).T,
        )


class _Awq(QuantizedModule):
    marker = "qweight"

    @staticmethod
    def check_settings(settings: Settings) -> None:
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            _refuse(f"{bits}-bit AWQ")
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if (layout := "llm-awq" if settings.get("backend") == "llm-awq" else layout) != "gemm":
            _refuse(f"AWQ in the {layout} layout")

    def _describe(self) -> None:
        groups, words = (*self._need("scales").shape, 0)[0], ceil_div(self.outputs, 8)
        self._words = self._take("qweight", ("I32",), (self.inputs, words))
        self._scales = self._take("scales", FLOAT_TYPES, (max(groups, 1), self.outputs))
        self._zeros = self._take("qzeros", ("I32",), (groups, words))
        stated = [self._settings.get(name) for name in ("group_size", "q_group_size")]
        self.quantized = Quantized(4, self._group_size(groups, stated), False)

    def _open(self) -> tuple[ValuesOf, Bytes, NDArray[np.float32]]:
        words = self._reader.stored(self._words)

        def values_of(start: int, end: int) -> Bytes:
            return _unpack_down_columns(words[:, start // 8 : ceil_div(end, 8)].T, 4, _AWQ_ORDER)

        return (
            values_of,
            _unpack_down_columns(self._reader.stored(self._zeros).T, 4, _AWQ_ORDER),
            self._reader.floats(self._scales).T,
        )


class _CompressedTensors(QuantizedModule):
    """The compressed-tensors format. Its values are signed, but packed ones are offset by half the range, like ours."""

    marker = "weight_scale"

    @staticmethod
    def check_settings(settings: Settings) -> None:
        if settings.get("transform_config"):
            _refuse("transforms around its weights")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            _refuse(f"the {sparsity} format")
        if settings.get("format") == "marlin-24":
            _refuse("the marlin-24 format")
        for weights in _CompressedTensors._schemes(settings):
            bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
            if kind != "int" or bits not in (4, 8):
                _refuse(f"{bits}-bit {kind} values")
            if (strategy := weights.get("strategy")) not in (None, "tensor", "channel", "group"):
                _refuse(f"a scale for each {strategy}")

    @staticmethod
    def stated(settings: Settings) -> tuple[Any, Any, Any]:
        weights = next(iter(_CompressedTensors._schemes(settings)), {})
        return weights.get("num_bits", 8), weights.get("group_size"), weights.get("actorder") in ("group", "dynamic")

    @staticmethod
    def _schemes(settings: Settings) -> list[Settings]:
        groups = (settings.get("config_groups") or {}).values()  # a preset scheme is only a list of targets
        return [group["weights"] for group in groups if isinstance(group, Mapping) and group.get("weights")]

    def _describe(self) -> None:
        if packed := self._find("weight_packed"):
            words = (0, *packed.shape)[-1]
            bits, self._values = self._bits_in(words), self._take("weight_packed", ("I32",), (self.outputs, words))
        elif self._need("weight").dtype in FLOAT_TYPES:
            _refuse("compressed-tensors and saved uncompressed")
        else:
            bits, self._values = 8, self._take("weight", ("I8",), (self.outputs, self.inputs))
        groups = max((1, *self._need("weight_scale").shape)[-1], 1)
        shapes = [(self.outputs, groups), (1, 1), (1,), ()]
        self._scales, self._zeros = self._take("weight_scale", FLOAT_TYPES, *shapes), self._find("weight_zero_point")
        schemes = self._schemes(self._settings)
        if self._zeros and self._zeros.dtype == "I32":
            self._take("weight_zero_point", ("I32",), (ceil_div(self.outputs * bits, 32), groups))
        elif self._zeros or {weights.get("symmetric") for weights in schemes} == {False}:
            self._take("weight_zero_point", ("I8",), *shapes)
        self._take_group_index("weight_g_idx")
        # Saved activation scales are ignored: activations are quantized dynamically per block, which is finer.
        for suffix in ("weight_shape", "input_scale", "input_zero_point", "output_scale", "output_zero_point"):
            self._find(suffix)
        stated = [weights.get("group_size") for weights in schemes]
        self.quantized = Quantized(bits, self._group_size(groups, stated), self._group_index is not None)

    def _open(self) -> tuple[ValuesOf, Bytes, NDArray[np.float32]]:
        bits, shape = self.quantized.bits, (self.outputs, ceil_div(self.inputs, self.quantized.group))

        def unsigned(signed: NDArray[Any]) -> Bytes:
            return signed.view(np.uint8) + np.uint8(2 ** (bits - 1))

        def values_of(start: int, end: int) -> Bytes:
            stored = self._reader.stored(self._values, start, end - start)
            return _unpack_along_rows(stored, bits) if self._values.dtype == "I32" else unsigned(stored)

        stored = np.atleast_2d(self._reader.stored(self._zeros) if self._zeros else np.int8(0))
        zeros = (
            np.broadcast_to(unsigned(stored), shape) if stored.dtype == np.int8 else _unpack_down_columns(stored, bits)
        )
        return values_of, zeros, np.broadcast_to(self._reader.floats(self._scales), shape)


class _Mxfp4(QuantizedModule):
    """One expert of a stacked MXFP4 tensor, as gpt-oss stores it. Each scale is one byte, a float32's exponent."""

    marker = "blocks"

    @staticmethod
    def check_settings(settings: Settings) -> None:
        """MXFP4 has no settings to check."""

    @staticmethod
    def tensor_name(module: str, suffix: str) -> str:
        stack, bracket, place = module.partition("[")
        return f"{stack}_{suffix}{bracket}{place}"

    def _describe(self) -> None:
        groups, self.quantized = ceil_div(self.inputs, MXFP4.group), MXFP4
        self._values = self._take("blocks", ("U8",), (self.outputs, groups, MXFP4.group // 2))
        self._exponents = self._take("scales", ("U8",), (self.outputs, groups))

    def _open(self) -> tuple[ValuesOf, Bytes, NDArray[np.float32]]:
        def values_of(start: int, end: int) -> Bytes:
            return _unpack_along_rows(self._reader.stored(self._values, start, end - start).reshape(end - start, -1), 4)

        exponents = self._reader.stored(self._exponents)
        scales = np.left_shift(exponents, 23, dtype=np.uint32).view(np.float32) / np.float32(2)
        return values_of, np.zeros_like(exponents), scales


FORMATS: dict[str, type[QuantizedModule]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "mxfp4": _Mxfp4,
}


def format_name(config: Mapping[str, Any]) -> str | None:
    """Returns the checkpoint's key in FORMATS, "gguf", or None if it is not quantized. Other methods are refused."""
    if not (settings := config.get("quantization_config")):
        return None
    name = str(settings.get("quant_method")).lower().replace("_", "-")
    if name == "gguf":
        return name
    if name not in FORMATS:
        _refuse(name if "quant_method" in settings else "a method that its config does not name")
    FORMATS[name].check_settings(settings)
    return name
