"""Compares each kernel with its twin in float32, as the model calls it: at its widths, and with its constants."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.backends.batch import Batch, CacheLayer
from outlast.backends.cuda.kernels.packing import Packed
from outlast.backends.cuda.plain import GpuState, PlainOps
from outlast.backends.protocol import Experts, Scan
from outlast.backends.torch.int8_cache import Int8Cache
from outlast.backends.torch.ops import LayerStates, LoadedModel
from outlast.backends.weights import Matrix, Norm, Vector, Weight
from outlast.common.gpu_verdict import Kernel

LIMITS = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-4}  # several times what rounding explains
_INT8_LIMIT = 2.5e-2  # the twin's cache is not rounded
_SCORE_SPREAD, _SHARE_OF_CAP = 2, 1 / 8
_MEANINGFUL = ("angles", "routes")  # the arguments that random numbers cannot stand in for
_CHANGED_IN_PLACE = {"add_norm": "residual", "soft_cap": "x"}
_ON_THE_CACHE = ("rotate_and_store", "store_latents", "attention")


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The worst row's error. Its largest element counts too, so that one wrong number cannot hide in a wide row."""
    if not expected.numel():
        return 0.0
    expected = expected.float().flatten(0, -2)
    errors, ratios = got.float().flatten(0, -2) - expected, []
    for order, leeway in ((2, 1), (torch.inf, 3)):
        sizes = torch.linalg.vector_norm(expected, order, dim=1)
        sizes = leeway * sizes.maximum(sizes.mean()).clamp(min=1e-30)
        ratios.append((torch.linalg.vector_norm(errors, order, dim=1) / sizes).max())
    return float(torch.stack(ratios).max())


class _InFloat32(dict[Weight, Tensor]):
    def __init__(self, weights: dict[Weight, Tensor]) -> None:
        self._weights = weights

    def __missing__(self, weight: Weight) -> Tensor:
        return self._weights[weight].float()


class KernelCheck:
    """Takes every call of a kernel. It overwrites the inputs and the caches with random numbers, and runs both ways.

    A verdict thus depends on no token. Calls that differ only in their weights are compared once in each step.
    """

    def __init__(self, loaded: LoadedModel, on_gpu: GpuState, check_weights: Callable[[], None]) -> None:
        self._loaded, self._on_gpu, self._parts, self._check_weights = loaded, on_gpu, on_gpu.parts, check_weights
        self._results: dict[Hashable, Tensor | None] = {}
        self._random = torch.Generator("cuda" if loaded.device.is_gpu else "cpu")
        self.is_conclusive = True  # unless the weights are damaged

    def begin_step(self) -> None:
        self._results.clear()

    def __call__(self, part: Kernel, method: Callable[..., Any], ops: PlainOps, *args: Any, **kwargs: Any) -> Any:
        _, *named = inspect.signature(method).bind(ops, *args, **kwargs).arguments.items()
        arguments = dict(named)
        if self._loaded.progress.on_trial:  # the kernel on trial calls this one, and needs its true result
            return self._compare(part, method, ops, arguments)
        key = part, *(self._form(part, value) for value in arguments.values())
        if key not in self._results:
            self._randomize(part, arguments)
            self._results[key] = self._compare(part, method, ops, arguments)
        return None if (result := self._results[key]) is None else result.clone()

    def _compare(self, part: Kernel, method: Callable[..., Any], ops: PlainOps, arguments: dict[str, Any]) -> Any:
        exact, copies = self._exact(part, arguments)
        result = getattr(PlainOps(exact, self._on_gpu, ops.rows), method.__name__)(**copies)
        expected = [each.to(self._loaded.dtype) for each in _outputs(part, result, exact, copies)]
        if not all(each.isfinite().all() for each in expected):
            self._parts.failed[part], self.is_conclusive = "its twin's result is not finite", False
        else:
            with self._parts.trying(part):
                got = _outputs(part, method(ops, **arguments), self._loaded, arguments)
                for pair in zip(got, _outputs(part, result, exact, copies), strict=True):
                    self._parts.judge(part, relative_error(*pair), self._limit(part))
        if not self._parts.works(part):
            with self._parts.blaming(part):
                self._check_weights()  # it may have written anywhere
        return None if result is None else expected[0]

    def _limit(self, part: Kernel) -> float:
        limit = LIMITS[self._loaded.dtype]
        if part not in _ON_THE_CACHE or not isinstance(self._loaded.caches[0][1], Int8Cache):
            return limit
        # After the Hadamard transform, attention rounds the queries, and its twin the keys.
        return 2 * limit if part == "attention" else limit + _INT8_LIMIT

    def _randomize(self, part: Kernel, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if isinstance(value, Tensor) and value.is_floating_point() and name not in _MEANINGFUL:
                value.normal_(0.25, arguments.get("cap", 1), generator=self._random)
        if part == "attention":  # scores that bend under a soft cap, and are not so large that rounding decides them
            spread = max(_SCORE_SPREAD, _SHARE_OF_CAP * arguments.get("soft_cap", 0))
            key_dim = self._loaded.caches[arguments["layer"].group][0].key_dim
            arguments["queries"].mul_(spread / (arguments["scale"] * key_dim**0.5))
        for stored in _stored(part, self._loaded, arguments):
            stored[:] = torch.empty_like(stored[:]).normal_(generator=self._random)

    def _exact(self, part: Kernel, arguments: dict[str, Any]) -> tuple[LoadedModel, dict[str, Any]]:
        """Copies what the call uses, in float32. Its layer becomes the only one."""
        exact = dataclasses.replace(self._loaded, dtype=torch.float32, weights=_InFloat32(self._loaded.weights))
        copies = {name: _widened(value) for name, value in arguments.items()}
        if layer := arguments.get("layer"):
            copies["layer"] = dataclasses.replace(layer, index=0)
            stored = [_widened(each[:]) for each in _stored(part, self._loaded, arguments)]
            if part in _ON_THE_CACHE:
                exact.caches = [(spec, stored[0][None]) for spec, _ in exact.caches]
            else:
                exact.states = [LayerStates(exact.states[layer.index].spec, *stored)]
        return exact, copies

    def _form(self, part: Kernel, value: Any) -> Hashable:
        """What a compiled kernel can depend on."""
        match value:
            case Tensor():
                return value.shape, value.stride(), value.dtype, value.storage_offset() * value.itemsize % 16
            case CacheLayer() if part in _ON_THE_CACHE:
                return self._loaded.caches[value.group][0], value.is_borrowed
            case CacheLayer():
                return self._loaded.states[value.index].spec
            case Matrix():
                return self._on_gpu.form_of(value)
            case Packed():
                return value.layout, value.outputs
            case Vector():
                return value.size
            case Norm() | Scan() | Experts():
                return tuple(self._form(part, each) for each in vars(value).values())
            case tuple():
                return tuple(self._form(part, each) for each in value)
            case Batch() | np.ndarray():
                return None
        return repr(value)


def _widened(value: Any) -> Any:
    return value.to(torch.float32, copy=True) if isinstance(value, Tensor) and value.is_floating_point() else value


def _stored(part: Kernel, loaded: LoadedModel, arguments: dict[str, Any]) -> list[Any]:
    """The KV cache or the recurrent states of the call's layer."""
    if not (layer := arguments.get("layer")):
        return []
    return [loaded.caches[layer.group][1][layer.index]] if part in _ON_THE_CACHE else [*loaded.states[layer.index][1:]]


def _outputs(part: Kernel, result: Tensor | None, loaded: LoadedModel, arguments: dict[str, Any]) -> list[Tensor]:
    changed = [each for each in (result, arguments.get(_CHANGED_IN_PLACE.get(part, ""))) if each is not None]
    return changed + [each[:] for each in _stored(part, loaded, arguments)]
