"""AWQ in its GEMM layout: words that run along the outputs, with their fields interleaved."""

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
    unpack_down_columns,
)
from outlast.models.loading.tensor_files import FLOAT_TYPES

_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


class Awq(Method):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            refuse(f"{bits}-bit AWQ")
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if (layout := "llm-awq" if settings.get("backend") == "llm-awq" else layout) != "gemm":
            refuse(f"AWQ in the {layout} layout")

    def stated(self) -> Quantized:
        return stated_integers(4, self._settings.get("group_size", self._settings.get("q_group_size", 128)), False)

    def module(self, stored: StoredModule) -> QuantizedModule | None:
        return _Module(stored, self._settings) if stored.find("qweight") else None


class _Module(QuantizedModule):
    def __init__(self, stored: StoredModule, settings: Settings) -> None:
        super().__init__(stored)
        groups, words = (*stored.need("scales").shape, 0)[0], ceil_div(self.outputs, 8)
        self._words = stored.take("qweight", ("I32",), (self.inputs, words))
        self._scales = stored.take("scales", FLOAT_TYPES, (max(groups, 1), self.outputs))
        self._zeros = stored.take("qzeros", ("I32",), (groups, words))
        stated = [settings.get(name) for name in ("group_size", "q_group_size")]
        self.quantized = Quantized(4, self._group_size(groups, stated))

    def _open(self) -> RowsOf:
        reader = self.stored.reader
        words, zeros = reader.stored(self._words), unpack_down_columns(reader.stored(self._zeros).T, 4, _ORDER)
        scales = reader.floats(self._scales).T

        def rows_of(rows: slice) -> IntegerRows:
            values = unpack_down_columns(words[:, rows.start // 8 : ceil_div(rows.stop, 8)].T, 4, _ORDER)
            return IntegerRows(values, zeros[rows].copy(), scales[rows].copy())

        return rows_of
