"""Gives a GGUF file's tensors their transformers names, and notes how to undo what the converter did to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import Conversion, StoredTensor, Swap
from outlast.models.loading.gguf.blocks import BLOCK_TYPES
from outlast.models.loading.gguf.header import row_bytes
from outlast.models.loading.tensor_files import FLOAT_TYPES, TensorReader

SUFFIXES = (".weight", ".bias")
_MAX_TENSORS, _MAX_NUMBERS = 1 << 18, 4096  # these bound the memory that a damaged header can take


class Tensors:
    """Tensors move from `stored`, under the file's names, to `named`. Absent ones are skipped: the reader refuses."""

    def __init__(self, path: str, stored: Mapping[str, StoredTensor], *, has_values: bool = True) -> None:
        self.path, self.stored, self._has_values = path, dict(stored), has_values
        self.named: dict[str, StoredTensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def any_ends_with(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.stored)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.stored:
            self.refuse(f"it lacks the tensor {name}")
        return self.stored[name].shape

    def take(self, name: str) -> StoredTensor:
        self.shape(name)
        return self.stored.pop(name)

    def flatten(self, name: str) -> None:
        if tensor := self.stored.get(name):
            self.stored[name] = replace(tensor, shape=(math.prod(tensor.shape),))

    def numbers(self, name: str, count: int) -> list[float]:
        """Takes a small vector whose values are needed before any weights are loaded."""
        if self.shape(name) != (count,) or count > _MAX_NUMBERS or self.stored[name].dtype not in FLOAT_TYPES:
            self.refuse(f"{name} is not a vector of {count} floats")
        tensor = self.stored.pop(name)
        values: list[float] = TensorReader().floats(tensor).tolist() if self._has_values else [1.0] * count
        if not all(0 < value < math.inf for value in values):
            self.refuse(f"{name} has values that are not positive")
        return values

    def rename(self, modules: Mapping[str, str], old_prefix: str = "", new_prefix: str = "") -> None:
        """Names each module's weight and bias."""
        for old, new in modules.items():
            for suffix in SUFFIXES:
                self.move(f"{old_prefix}{old}{suffix}", f"{new_prefix}{new}{suffix}")

    def move(self, old: str, new: str) -> None:
        if old in self.stored:
            [scale] = self._scales(old, 1)
            self._name(new, self.stored.pop(old), scale)

    def unstack(self, old: str, new: str, count: int) -> None:
        """Names each slice of a stacked tensor. `new` has {} for the index."""
        if old in self.stored:
            scales = self._scales(old, count)
            for index, (tensor, scale) in enumerate(zip(self.slices(old, count), scales, strict=True)):
                self._name(new.format(index), tensor, scale)

    def slices(self, name: str, count: int) -> list[StoredTensor]:
        """Takes a tensor apart along its first axis."""
        if len(shape := self.shape(name)) < 2 or shape[0] != count:
            self.refuse(f"{name} has the shape {list(shape)}, and should be a stack of {count}")
        if len(self.named) + count > _MAX_TENSORS:
            self.refuse(f"it stacks over {_MAX_TENSORS:,} tensors")
        stack = self.stored.pop(name)
        stride = row_bytes(stack.dtype, math.prod(shape[1:]))
        return [StoredTensor(stack.path, stack.offset + at * stride, stack.dtype, shape[1:]) for at in range(count)]

    def split(self, tensor: StoredTensor, sizes: Sequence[int]) -> list[StoredTensor]:
        """Cuts a tensor into runs of rows."""
        parts, offset, row = [], tensor.offset, math.prod(tensor.shape[1:])
        block = BLOCK_TYPES[tensor.dtype].inputs if tensor.dtype in BLOCK_TYPES else 1
        if sum(sizes) != tensor.shape[0] or any(size < 1 or size * row % block for size in sizes):
            self.refuse(f"a fused tensor of shape {list(tensor.shape)} does not split into {list(sizes)} rows")
        for size in sizes:
            parts.append(replace(tensor, offset=offset, shape=(size, *tensor.shape[1:])))
            offset += row_bytes(tensor.dtype, size * row)
        return parts

    def unfuse(self, name: str, parts: Mapping[str, int]) -> None:
        """Replaces a stored tensor with runs of its rows."""
        if name in self.stored:
            if doubled := parts.keys() & self.stored.keys():
                self.refuse(f"it has both {name} and {min(doubled)}")
            self.stored.update(zip(parts, self.split(self.stored.pop(name), list(parts.values())), strict=True))

    def join(self, name: str, pieces: Sequence[StoredTensor], shape: tuple[int, ...] = (), **undoing: Any) -> None:
        """Names the tensor that `pieces` make up together. They have one shape, unless some are transposed."""
        if len({piece.shape for piece in pieces}) > 1 and not any(piece.conversion for piece in pieces):
            self.refuse(f"the tensors that make up {name} differ in shape")
        shape = shape or (len(pieces) * pieces[0].shape[0], *pieces[0].shape[1:])
        self.named[name] = replace(pieces[0], shape=shape, conversion=Conversion(tuple(pieces), **undoing))

    def transpose(self, old: str, new: str) -> None:
        """Names a matrix of floats that the converter has left as [inputs, outputs]."""
        if len(shape := self.shape(old)) != 2 or self.stored[old].dtype not in FLOAT_TYPES:
            self.refuse(f"{old} is not a matrix of floats")
        self.join(new, [replace(self.stored.pop(old), shape=(math.prod(shape), 1))], shape[::-1], rows=Swap(*shape))

    def undo(self, name: str, **undoing: Any) -> None:
        """Sets fields of a named tensor's `Conversion`."""
        if tensor := self.named.get(name):
            self.named[name] = replace(tensor, conversion=replace(tensor.conversion or Conversion(), **undoing))

    def drop(self, *, prefixes: tuple[str, ...] = (), suffixes: tuple[str, ...] = ()) -> None:
        kept = (name for name in self.stored if not (name.startswith(prefixes) or name.endswith(suffixes)))
        self.stored = {name: self.stored[name] for name in kept}

    def finish(self) -> dict[str, StoredTensor]:
        if self.stored:
            self.refuse(f"it has unexpected tensors ({len(self.stored)}, such as {min(self.stored)})")
        return self.named

    def refuse(self, cause: str) -> NoReturn:
        raise InvalidInputError(f"{self.path} is not a model that Outlast can run, since {cause}.", "model")

    def _scales(self, name: str, count: int) -> list[float]:
        """An NVFP4 tensor has its own factor, or one for each expert, in a tensor beside it."""
        beside = f"{name.removesuffix('.weight')}.scale"
        is_scaled = self.stored[name].dtype == "NVFP4" and beside in self.stored
        return self.numbers(beside, count) if is_scaled else [1.0] * count

    def _name(self, name: str, tensor: StoredTensor, scale: float) -> None:
        if name in self.named:
            self.refuse(f"it has two tensors for {name}")
        self.named[name] = tensor
        if scale != 1:
            self.undo(name, scale=scale)
