"""GPTQ: words that run down the inputs, with a zero point and a scale for each group."""

from collections.abc import Mapping

import numpy as np

from outlast.backends.weights import IntegerRows, Quantized
from outlast.common.sizes import ceil_div
from outlast.models.loading.quantized.module import (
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
from outlast.models.loading.tensor_files import FLOAT_TYPES


class Gptq(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (bits := settings.get("bits", 4)) not in (4, 8):
            refuse(f"{bits}-bit GPTQ")
        if (layout := _layout(settings)) not in ("gptq", "gptq_v2"):
            refuse(f"GPTQ in the {layout} format")
        if (word := settings.get("pack_dtype") or "int32") != "int32":
            refuse(f"GPTQ in words of {word}")
        if rotation := settings.get("rotation"):  # the activations would have to be rotated too
            refuse(f"a {rotation} rotation")

    def stated(self) -> Quantized:
        settings = self._settings
        return stated_integers(settings.get("bits", 4), settings.get("group_size", 128), settings.get("desc_act"))

    def module(self, stored: StoredModule) -> QuantizedModule | None:
        return _Module(stored, self._settings) if stored.find("qweight") else None


def _layout(settings: Settings) -> str:
    default = "marlin" if settings.get("is_marlin_format") else "gptq"
    return str(settings.get("checkpoint_format") or settings.get("format") or default).lower()


class _Module(QuantizedModule):
    def __init__(self, stored: StoredModule, settings: Settings) -> None:
        super().__init__(stored)
        words, groups = ((*stored.need(suffix).shape, 0)[0] for suffix in ("qweight", "scales"))
        overrides = [each for each in (settings.get("dynamic") or {}).values() if isinstance(each, Mapping)]
        stated = [each.get("group_size") for each in (settings, *overrides)]
        bits, group = self._bits_in(words), self._group_size(groups, stated)
        self._words = stored.take("qweight", ("I32",), (words, self.outputs))
        self._scales = stored.take("scales", FLOAT_TYPES, (max(groups, 1), self.outputs))
        self._zeros = stored.take("qzeros", ("I32",), (groups, ceil_div(self.outputs * bits, 32)))
        self._take_group_index("g_idx")
        act_order = any(each.get("desc_act") for each in (settings, *overrides))
        self.quantized, self._is_v1 = Quantized(bits, group, act_order and groups > 1), _layout(settings) == "gptq"

    def _open(self) -> RowsOf:
        bits, reader = self.quantized.bits, self.stored.reader
        words, zero_words = reader.stored(self._words), reader.stored(self._zeros)
        # GPTQ v1 stores each zero point minus one, subtracted from the whole word, so a 0 borrows from its neighbour.
        if self._is_v1:
            zero_words += np.int32(0x11111111 if bits == 4 else 0x01010101)
        zeros, scales = unpack_down_columns(zero_words.T, bits), reader.floats(self._scales).T
        return lambda rows: IntegerRows(
            unpack_along_rows(words[:, rows].T, bits), zeros[rows].copy(), scales[rows].copy()
        )
