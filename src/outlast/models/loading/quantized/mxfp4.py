"""MXFP4: E2M1 floats, two to a byte, with a power of two for every 32 inputs."""

import numpy as np

from outlast.backends.weights import MXFP4, IntegerRows, Quantized
from outlast.common.sizes import ceil_div
from outlast.models.loading.quantized.module import Method, QuantizedModule, RowsOf, StoredModule, unpack_along_rows


class Mxfp4(Method):
    """gpt-oss's layout, in which only the stacks of experts are quantized."""

    def stated(self) -> Quantized:
        return MXFP4

    def module(self, stored: StoredModule) -> QuantizedModule | None:
        if not stored.find("blocks"):
            return None
        return Mxfp4Module(stored, "blocks", "scales", (ceil_div(stored.inputs, MXFP4.group), MXFP4.group // 2))


class Mxfp4Module(QuantizedModule):
    """`values` and `scales` are the suffixes of its tensors. Each scale is one byte, a float32's exponent."""

    quantized = MXFP4

    def __init__(self, stored: StoredModule, values: str, scales: str, row_shape: tuple[int, ...]) -> None:
        super().__init__(stored)
        self._values, self._scales_suffix = stored.take(values, ("U8",), (self.outputs, *row_shape)), scales
        self._exponents = stored.take(scales, ("U8", "F8_E8M0"), (self.outputs, ceil_div(self.inputs, MXFP4.group)))

    def _open(self) -> RowsOf:
        exponents = self.stored.reader.stored(self._exponents)
        if exponents.max() == 0xFF:
            self.stored.refuse_values(self._scales_suffix, "NaN")
        scales = np.left_shift(exponents, 23, dtype=np.uint32).view(np.float32) / np.float32(2)

        def rows_of(rows: slice) -> IntegerRows:
            pairs = self._read(self._values, rows)
            values = unpack_along_rows(pairs.reshape(len(pairs), -1), 4)
            return IntegerRows(values, np.zeros_like(exponents[rows]), scales[rows])

        return rows_of
