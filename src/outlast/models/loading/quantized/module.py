"""What the formats share: finding a module's tensors, and reading them a bounded slice at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Indices
from outlast.backends.weights import IntegerRows, Quantized
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.common.sizes import ceil_div, round_up
from outlast.models.loading.tensor_files import TensorReader, check_tensor

Bytes: TypeAlias = NDArray[np.uint8]
Settings: TypeAlias = Mapping[str, Any]
RowsOf: TypeAlias = Callable[[slice], IntegerRows]

ALL_INPUTS = 1 << 30  # a group size that covers any row
SCALAR_SHAPES = ((), (1,), (1, 1))
_SLICE_ELEMENTS = 1 << 21
# Saved activation scales are unused: activations are quantized dynamically per block, which is finer.
_ACTIVATION_SUFFIXES = (
    "input_scale",
    "input_global_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
)
# A stack of experts is a parameter and not a module, so the names of its other tensors extend its own.
_IN_STACKS = {"weight": "", "weight_scale_inv": "_scale_inv"} | {
    suffix: f"_{suffix}" for suffix in ("blocks", "scales", "weight_scale", "weight_scale_2", *_ACTIVATION_SUFFIXES)
}
STACK_SUFFIXES = tuple(_IN_STACKS.values())


def refuse(what: str) -> NoReturn:
    raise InvalidInputError(
        f"The checkpoint is quantized with {what}, which Outlast cannot read: use the model's 16-bit checkpoint, or "
        "one in GGUF, FP8, NVFP4 or MXFP4, or in GPTQ, AWQ or compressed-tensors with integers of 4 or 8 bits.",
        "model",
    )


def unpack_along_rows(words: NDArray[Any], bits: int) -> Bytes:
    """Unpacks [n, m] words into [n, m * 32 / bits] values."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return pairs
    wide = pairs.astype("<u2")
    values: Bytes = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return values


def unpack_down_columns(words: NDArray[Any], bits: int, order: Sequence[int] | None = None) -> Bytes:
    """Unpacks [n, m] words into [n * 32 / bits, m] values. Field i of a word holds row `order[i]` of its run."""
    words = np.ascontiguousarray(words)
    values = np.empty((len(words), 32 // bits, words.shape[1]), np.uint8)
    for field, row in enumerate(order or range(32 // bits)):
        values[:, row] = words >> field * bits & 2**bits - 1
    return values.reshape(-1, words.shape[1])


class StoredModule:
    """The tensors of one linear module, or of one expert in a stack, by their suffixes."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        reader: TensorReader,
        name: str,
        outputs: int,
        inputs: int,
        *,
        transposed: bool = False,
    ) -> None:
        self.transposed = transposed  # its weights and scales have the inputs first
        self._tensors, self.reader, self.name, self.outputs, self.inputs = tensors, reader, name, outputs, inputs
        self.found: set[str] = set()  # the names of the tensors that have been asked for

    def find(self, suffix: str) -> StoredTensor | None:
        if tensor := self._tensors.get(name := self._name_of(suffix)):
            self.found.add(name)
        return tensor

    def need(self, suffix: str) -> StoredTensor:
        if tensor := self.find(suffix):
            return tensor
        raise InvalidInputError(f"The checkpoint lacks {self._name_of(suffix)}: download it again.", "model")

    def take(self, suffix: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        check_tensor(self._name_of(suffix), tensor := self.need(suffix), types, *shapes)
        return tensor

    def refuse_values(self, suffix: str, what: str) -> NoReturn:
        raise InvalidInputError(f"The checkpoint is damaged: {self._name_of(suffix)} holds {what}.", "model")

    def _name_of(self, suffix: str) -> str:
        stack, bracket, place = self.name.partition("[")
        if not bracket:
            own, shared = f"{self.name}.{suffix}", f"{self.name.partition('.shard_')[0]}.{suffix}"
            # The shards of an embedding table may have one scale for all.
            return shared if own not in self._tensors and shared in self._tensors else own
        name = stack + _IN_STACKS.get(suffix, f"_{suffix}")
        is_shared = name in self._tensors and not self._tensors[name].shape  # one scale for all the experts
        return name if is_shared else f"{name}[{place}"


class QuantizedModule(ABC):
    """One quantized linear module. The constructor checks its tensors' dtypes and shapes, and reads no file."""

    quantized: Quantized

    def __init__(self, stored: StoredModule) -> None:
        self.stored, self.outputs, self.inputs = stored, stored.outputs, stored.inputs
        self._group_index: StoredTensor | None = None
        for suffix in _ACTIVATION_SUFFIXES:
            stored.find(suffix)

    @abstractmethod
    def _open(self) -> RowsOf:
        """Reads what all rows need, and returns a reader for a range of them."""

    def rows(self, wants: Callable[[int, int], object] = lambda start, end: True) -> Iterator[tuple[int, IntegerRows]]:
        if not self.quantized.permuted and (self.input_order() != np.arange(self.inputs)).any():
            raise InvalidInputError(f"{self.stored.name} is in act-order: set desc_act in the model's config.", "model")
        rows_of, step = self._open(), round_up(ceil_div(_SLICE_ELEMENTS, self.inputs), 64)
        for start in range(0, self.outputs, step):
            if wants(start, end := min(start + step, self.outputs)):
                rows = rows_of(slice(start, end))
                yield start, rows._replace(values=rows.values[: end - start, : self.inputs])

    def input_order(self) -> Indices:
        in_order = np.arange(self.inputs, dtype=np.int32)
        if self._group_index is None or ((groups := self.stored.reader.stored(self._group_index)) == -1).all():
            return in_order
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order // self.quantized.group).any():
            refuse(f"groups of unequal size (in {self.stored.name})")
        return order

    def _read(self, tensor: StoredTensor, rows: slice) -> NDArray[Any]:
        return self.stored.reader.stored(tensor, rows.start, rows.stop - rows.start)

    def _take_group_index(self, suffix: str) -> None:
        if self.stored.find(suffix):
            self._group_index = self.stored.take(suffix, ("I32", "I64"), (self.inputs,))

    def _bits_in(self, words: int) -> int:
        """Infers the bit width from the number of words that hold one output's weights."""
        bits = next((bits for bits in (4, 8) if ceil_div(self.inputs * bits, 32) == words), None)
        return bits or refuse(f"{32 * words / self.inputs:.2g} bits (in {self.stored.name})")

    def _group_size(self, groups: int, stated: Sequence[Any]) -> int:
        if groups <= 1:
            return self.inputs
        candidates = (size for size in (*stated, self.inputs // groups) if isinstance(size, int) and size > 0)
        size = next((size for size in candidates if ceil_div(self.inputs, size) == groups), None)
        if not size or size % 32:
            refuse(f"groups of {size or 'an unstated number of'} inputs (in {self.stored.name})")
        return size


class Method(ABC):
    """A config's `quant_method`. The constructor refuses settings that Outlast cannot read."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @abstractmethod
    def stated(self) -> Quantized | None:
        """The format that the settings state, or the main one if they state several."""

    @abstractmethod
    def module(self, stored: StoredModule) -> QuantizedModule | None:
        """The module in the format that its tensors show, or None if it is not quantized."""


def stated_integers(bits: int, group: Any, act_order: Any) -> Quantized:
    if group in (None, -1):
        return Quantized(bits, ALL_INPUTS)
    return Quantized(bits, checks.one_of("group_size", group, (32, 64, 128, 256, 512, 1024)), bool(act_order))
