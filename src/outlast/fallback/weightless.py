"""Runs a model that has no weights, so that one of any size can be examined in a moment."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_aten = torch.ops.aten


class Weightless(TorchDispatchMode):
    """The weights are on the meta device, and an operation that combines one with activations returns zeros.

    Activations are real, so that code which branches on them, such as an MoE router, still runs.
    """

    def __init__(self, rows: int, on_convolution: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows, self._on_convolution = rows, on_convolution
        self._from_row_numbers = WeakIdKeyDictionary()
        self.largest = 0  # the elements of the largest activation so far

    def follows_row_numbers(self, tensor: Tensor) -> bool:
        """Whether the tensor was computed from arange(rows), which in a packed batch is no token's position."""
        return tensor in self._from_row_numbers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket is _aten.convolution:
            self._on_convolution()
        inputs = _tensors_in((args, kwargs))
        result = _run(op, inputs, args, dict(kwargs or {}))
        marked = [each for each in inputs if self.follows_row_numbers(each)]
        # Integers that only select rows, as a router's do, leave no trace in the values.
        uses_values = torch.Tag.pointwise in op.tags or op.overloadpacket in (_aten._to_copy, _aten.embedding)
        for output in _tensors_in(result):
            inherits = any(uses_values or each.is_floating_point() or not output.is_floating_point() for each in marked)
            if inherits or (op.overloadpacket is _aten.arange and len(output) == self._rows):
                self._from_row_numbers[output] = True
            if not output.is_meta:
                self.largest = max(self.largest, output.numel())
        return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run(op: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    has_weights = any(each.is_meta for each in inputs)
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta" if has_weights else "cpu")
    if not has_weights:
        return op(*args, **kwargs)
    if op is _aten._local_scalar_dense.default:
        return torch.zeros((), dtype=args[0].dtype).item()
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
    shapes = op(*args, **kwargs)
    if all(each.is_meta for each in inputs):
        return shapes
    return tree_map_only(Tensor, lambda each: torch.zeros_like(each, device="cpu"), shapes)
