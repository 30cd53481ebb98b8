"""compressed-tensors, from llm-compressor: integers, FP8, NVFP4 and MXFP4, which one checkpoint may mix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.backends.weights import MXFP4, NVFP4, IntegerRows, Quantized
from outlast.common import checks
from outlast.common.sizes import ceil_div
from outlast.models.loading.quantized.fp8 import Block, Fp8Module, fp8_format
from outlast.models.loading.quantized.module import (
    SCALAR_SHAPES,
    Bytes,
    Method,
    QuantizedModule,
    RowsOf,
    Settings,
    StoredModule,
    refuse,
    stated_integers,
    unpack_along_rows,
    unpack_down_columns,
)
from outlast.models.loading.quantized.mxfp4 import Mxfp4Module
from outlast.models.loading.quantized.nvfp4 import Nvfp4Module
from outlast.models.loading.tensor_files import FLOAT_TYPES


class CompressedTensors(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.get("transform_config"):
            refuse("transforms around its weights")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            refuse(f"the {sparsity} format")
        if settings.get("format") == "marlin-24":
            refuse("the marlin-24 format")
        self._integer_schemes: list[Settings] = []
        self._float_formats: list[Quantized] = []
        self._blocks: list[Block] = []
        for group in checks.mapping("config_groups", settings.get("config_groups")).values():
            if isinstance(group, Mapping) and group.get("weights"):  # a preset scheme is only a list of targets
                self._add_scheme(checks.mapping("weights in config_groups", group["weights"]))

    def _add_scheme(self, weights: Settings) -> None:
        bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
        if kind not in ("int", "float") or bits not in (4, 8):
            refuse(f"{bits}-bit {kind} values")
        strategy, group = weights.get("strategy"), weights.get("group_size")
        more_strategies = () if kind == "int" else ("block",) if bits == 8 else ("tensor_group",)
        if strategy not in (None, "tensor", "channel", "group", *more_strategies):
            refuse(f"a scale for each {strategy} of {bits}-bit {kind} values")
        if kind == "int":
            self._integer_schemes.append(weights)
        elif weights.get("symmetric") is False:
            refuse(f"{bits}-bit float values with zero points")
        elif bits == 4:
            known = (each for each in (NVFP4, MXFP4) if each.group == group)
            self._float_formats.append(next(known, None) or refuse(f"4-bit float values in groups of {group}"))
        else:
            block = _fp8_block(weights)
            self._blocks += [block] if block else []
            self._float_formats.append(fp8_format(block))

    def stated(self) -> Quantized:
        if self._float_formats:
            return self._float_formats[0]
        weights = next(iter(self._integer_schemes), {})
        act_order = weights.get("actorder") in ("group", "dynamic")
        return stated_integers(weights.get("num_bits", 8), weights.get("group_size"), act_order)

    def module(self, stored: StoredModule) -> QuantizedModule | None:
        if not (scales := stored.find("weight_scale")):
            return None
        stored.find("weight_shape")
        dtype = (stored.find("weight_packed") or stored.need("weight")).dtype
        if dtype in FLOAT_TYPES:
            refuse("compressed-tensors and saved uncompressed")
        if dtype.startswith("F8"):
            return Fp8Module(stored, self._blocks)
        if dtype != "U8":
            return _Integers(stored, self._integer_schemes)
        if scales.dtype in ("U8", "F8_E8M0"):
            return Mxfp4Module(stored, "weight_packed", "weight_scale", (ceil_div(stored.inputs, 2),))
        return Nvfp4Module(stored, "weight_packed", "weight_global_scale", divides=True)


def _fp8_block(weights: Settings) -> Block | None:
    if weights.get("strategy") == "block":
        sizes = weights.get("block_structure")
        if isinstance(sizes, str):  # older versions wrote "128x128"
            sizes = [int(size) if size.isdecimal() else size for size in sizes.split("x")]
        return Block.of("block_structure", sizes)
    group = weights.get("group_size")
    return None if group in (None, -1) else Block.of("group_size", (1, group))


class _Integers(QuantizedModule):
    """Its values are signed, but packed ones are offset by half the range, like ours."""

    def __init__(self, stored: StoredModule, schemes: Sequence[Settings]) -> None:
        super().__init__(stored)
        if packed := stored.find("weight_packed"):
            words = (0, *packed.shape)[-1]
            bits, self._values = self._bits_in(words), stored.take("weight_packed", ("I32",), (self.outputs, words))
        else:
            bits, self._values = 8, stored.take("weight", ("I8",), (self.outputs, self.inputs))
        groups = max((1, *stored.need("weight_scale").shape)[-1], 1)
        shapes = [(self.outputs, groups), *SCALAR_SHAPES]
        self._scales, self._zeros = stored.take("weight_scale", FLOAT_TYPES, *shapes), stored.find("weight_zero_point")
        if self._zeros and self._zeros.dtype == "I32":
            stored.take("weight_zero_point", ("I32",), (ceil_div(self.outputs * bits, 32), groups))
        elif self._zeros or {weights.get("symmetric") for weights in schemes} == {False}:
            stored.take("weight_zero_point", ("I8",), *shapes)
        self._take_group_index("weight_g_idx")
        stated = [weights.get("group_size") for weights in schemes]
        self.quantized = Quantized(bits, self._group_size(groups, stated), self._group_index is not None)

    def _open(self) -> RowsOf:
        bits, shape = self.quantized.bits, (self.outputs, ceil_div(self.inputs, self.quantized.group))

        def unsigned(signed: NDArray[Any]) -> Bytes:
            return signed.view(np.uint8) + np.uint8(2 ** (bits - 1))

        saved = np.atleast_2d(self.stored.reader.stored(self._zeros) if self._zeros else np.int8(0))
        zeros = np.broadcast_to(unsigned(saved), shape) if saved.dtype == np.int8 else unpack_down_columns(saved, bits)
        scales = np.broadcast_to(self.stored.reader.floats(self._scales), shape)

        def rows_of(rows: slice) -> IntegerRows:
            stored = self._read(self._values, rows)
            values = unpack_along_rows(stored, bits) if self._values.dtype == "I32" else unsigned(stored)
            return IntegerRows(values, zeros[rows].copy(), scales[rows].copy())

        return rows_of
