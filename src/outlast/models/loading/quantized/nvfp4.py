"""NVFP4: E2M1 floats, two to a byte, with an E4M3 scale for every 16 inputs and a global scale over those."""

import numpy as np

from outlast.backends.weights import NVFP4, SUPER_BLOCK, IntegerRows, e4m3_floats
from outlast.common.sizes import ceil_div
from outlast.models.loading.quantized.module import (
    SCALAR_SHAPES,
    QuantizedModule,
    RowsOf,
    StoredModule,
    unpack_along_rows,
)
from outlast.models.loading.tensor_files import FLOAT_TYPES

_LARGEST_SCALE = 0x7E  # the codes above it are NaN or negative


class Nvfp4Module(QuantizedModule):
    """`values` and `global_scale` are the suffixes of its tensors. compressed-tensors divides by the global scale."""

    quantized = NVFP4

    def __init__(self, stored: StoredModule, values: str, global_scale: str, *, divides: bool) -> None:
        super().__init__(stored)
        self._values = stored.take(values, ("U8",), (self.outputs, ceil_div(self.inputs, 2)))
        self._scales = stored.take("weight_scale", ("F8_E4M3",), (self.outputs, ceil_div(self.inputs, NVFP4.group)))
        self._global_scale = stored.take(global_scale, FLOAT_TYPES, *SCALAR_SHAPES)
        self._global_suffix, self._divides = global_scale, divides

    def _open(self) -> RowsOf:
        global_scale = self.stored.reader.floats(self._global_scale).ravel()[0]
        with np.errstate(divide="ignore", over="ignore"):
            factor = np.float32(0.5) / global_scale if self._divides else np.float32(0.5) * global_scale
        if not np.isfinite(factor):
            self.stored.refuse_values(self._global_suffix, str(global_scale))

        def rows_of(rows: slice) -> IntegerRows:
            if (codes := self._read(self._scales, rows)).max() > _LARGEST_SCALE:
                self.stored.refuse_values("weight_scale", "NaN or a negative scale")
            values = unpack_along_rows(self._read(self._values, rows), 4)
            factors = np.full((len(codes), ceil_div(self.inputs, SUPER_BLOCK)), factor, np.float32)
            return IntegerRows(values, None, e4m3_floats(codes), scale_factors=factors)

        return rows_of
