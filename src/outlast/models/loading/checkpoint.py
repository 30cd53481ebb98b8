"""Matches a model's weights with a checkpoint's tensors, and reads them a bounded slice at a time."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Floats, Indices
from outlast.backends.weights import IntegerRows, Matrix, Segment, Weight, WeightReader
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource, StoredTensor
from outlast.common.sizes import ceil_div, round_up
from outlast.models.decoder import Decoder
from outlast.models.loading.quantized import method_of
from outlast.models.loading.quantized.module import STACK_SUFFIXES, QuantizedModule, StoredModule, refuse
from outlast.models.loading.tensor_files import FLOAT_TYPES, TensorReader, check_tensor, unstacked

_SLICE_ELEMENTS, _STORED_SLICE_ELEMENTS = 1 << 19, 1 << 22
_NEVER_USED = (
    r"\.(inv_freq|cos_cached|sin_cached|position_ids)$",  # buffers that follow from the config
    r"\.(q|k|v|kv|prob)_(scale|zero_point)$",  # for an 8-bit KV cache
    r"\.[kv]_proj\.[kv]_bias$",  # ModelOpt's offsets for such a cache
)


class Checkpoint(WeightReader):
    """A `WeightReader` for safetensors files and pickles, which refuses missing, unexpected and misshapen tensors.

    `on_progress` receives the fraction of the weights read so far.
    """

    def __init__(
        self, source: ModelSource, model: Decoder, on_progress: Callable[[float], None], reader: TensorReader
    ) -> None:
        self._reader, weights = reader, model.weights()
        # For tensor parallelism: a slice of a tensor may be left out if this is false for its first row and its end.
        self.wants_rows: Callable[[int, int], object] = lambda start, end: True
        self._on_progress, self._size, self._size_read = on_progress, sum(weight.size for weight in weights), 0
        shapes = {name: shape for weight in weights for name, shape in weight.shapes().items()}
        stacks = {name.partition("[")[0] + suffix for name in shapes if "[" in name for suffix in STACK_SUFFIXES}
        self._tensors = tensors = unstacked(source.tensors, stacks)
        self._modules = _quantized_modules(source.config, tensors, reader, weights)
        floats = shapes.keys() - self._modules.keys()
        # AutoGPTQ gives every module a bias, of zeros where the model has none.
        self._zero_biases = {_bias_of(name) for name in self._modules} & tensors.keys() - floats
        known = floats.union(self._zero_biases, *(module.stored.found for module in self._modules.values()))
        unused = re.compile("|".join((*_NEVER_USED, *model.unused_tensors)))
        head = tensors.get(model.head.parts[0][0])  # a pickle has a tied head under two names
        unexpected = {name for name in tensors.keys() - known if not unused.search(name) and tensors[name] != head}
        for problem, names in (("lacks", floats - tensors.keys()), ("has unexpected", unexpected)):
            if names:
                _refuse_mismatch(f"it {problem} tensors ({len(names)}, such as {min(names)})")
        for name in sorted(floats):
            check_tensor(name, tensors[name], FLOAT_TYPES, shapes[name])
        for table in (block.table for block in model.ngram_blocks()):
            if len(self.segments(table)) > 1:
                refuse(f"several formats in one embedding table (that of {table.parts[0][0]})")
        if source.max_model_len is None:  # the engine's first look at the model, since a worker may have no files
            _check_constants(tensors, model)

    def identity(self) -> bytes:
        return self._reader.identity()

    def segments(self, matrix: Matrix) -> list[Segment]:
        segments: list[Segment] = []
        for name, start, outputs in located_parts(matrix):
            quantized = self._modules[name].quantized if name in self._modules else None
            parts: tuple[tuple[str, int], ...] = ((name, outputs),)
            if segments and segments[-1].quantized == quantized and not (quantized and quantized.permuted):
                before, start, *_ = segments.pop()
                parts = before.parts + parts
            segments.append(Segment(dataclasses.replace(matrix, parts=parts), start, quantized))
        return segments

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        for name, first_row, rows in located_parts(weight):
            for start, values in self._slices(weight, name, rows):
                yield first_row + start, values
                self._count(values.size)

    def read_stored(self, matrix: Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
        if matrix.transposed:
            yield from self.read(matrix)
            return
        step = ceil_div(_STORED_SLICE_ELEMENTS, matrix.inputs)
        for name, first_row, rows in located_parts(matrix):
            for start in self._starts(rows, step):
                values = self._reader.stored(self._tensors[name], start, min(step, rows - start))
                yield first_row + start, values.reshape(-1, matrix.inputs)
                self._count(values.size)

    def read_integers(self, matrix: Matrix) -> Iterator[tuple[int, IntegerRows]]:
        for name, first_row, _ in located_parts(matrix):
            if (bias := _bias_of(name)) in self._zero_biases and self._reader.floats(self._tensors[bias]).any():
                _refuse_mismatch(f"it has an unexpected {bias}")
            for start, integers in self._modules[name].rows(self.wants_rows):
                yield first_row + start, integers
                self._count(integers.values.size)

    def input_order(self, matrix: Matrix) -> Indices:
        return self._modules[matrix.parts[0][0]].input_order()

    def _slices(self, weight: Weight, name: str, rows: int) -> Iterator[tuple[int, Floats]]:
        if not isinstance(weight, Matrix):
            stored = self._reader.floats(self._tensors[name]).T.ravel() if name else np.zeros(rows, np.float32)
            yield 0, (stored + np.float32(weight.plus)) * np.float32(weight.times)
        elif weight.transposed:
            yield 0, np.ascontiguousarray(self._reader.floats(self._tensors[name]).T)
        else:
            step = round_up(ceil_div(_SLICE_ELEMENTS, weight.inputs), 64)  # whole panels, for several threads
            for start in self._starts(rows, step):
                values = self._reader.floats(self._tensors[name], start, min(step, rows - start))
                yield start, values.reshape(-1, weight.inputs)

    def _starts(self, rows: int, step: int) -> list[int]:
        return [start for start in range(0, rows, step) if self.wants_rows(start, start + step)]

    def _count(self, size: int) -> None:
        self._size_read += size
        self._on_progress(self._size_read / self._size)


def located_parts(weight: Weight) -> Iterator[tuple[str, int, int]]:
    """Yields the name, first row and row count of each tensor that is stacked in `weight`."""
    first_row = 0
    for name, rows in weight.parts:
        yield name, first_row, rows
        first_row += rows


def _bias_of(weight_name: str) -> str:
    return f"{weight_name.removesuffix('.weight')}.bias"


def _refuse_mismatch(how: str) -> None:
    raise InvalidInputError(
        f"The checkpoint does not match its config.json, since {how}: take both from the same model.", "model"
    )


def _check_constants(tensors: dict[str, StoredTensor], model: Decoder) -> None:
    for name, values in model.constants:
        if tensor := tensors.get(name):
            check_tensor(name, tensor, ("I64",), (len(values),))
            if tuple(TensorReader().stored(tensor).tolist()) != values:
                _refuse_mismatch(f"its {name} has other values")


def _quantized_modules(
    config: dict[str, Any], tensors: dict[str, StoredTensor], reader: TensorReader, weights: list[Weight]
) -> dict[str, QuantizedModule]:
    """Finds the quantized modules, keyed by the name that each weight would have in a float checkpoint."""
    if not (method := method_of(config)):
        return {}
    modules = {}
    for matrix in (weight for weight in weights if isinstance(weight, Matrix)):
        for part, outputs in matrix.parts:
            name, transposed = part.removesuffix(".weight"), matrix.transposed and "[" in part
            stored = StoredModule(tensors, reader, name, outputs, matrix.inputs, transposed=transposed)
            if module := method.module(stored):
                modules[part] = module
    return modules
