"""Layers that keep a state of fixed size in place of a KV cache: Mamba-2, and LFM2's short convolution."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from outlast.backends.batch import Batch, CacheLayer, StateSpec
from outlast.backends.protocol import Array, Ops, Scan
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks

_LARGEST_STEP = 1e38  # stands for infinity, and fits a float32


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """A causal convolution between two gates."""

    rotary: ClassVar[None] = None

    input: Matrix
    convolution: Vector
    bias: Vector | None
    cache: StateSpec
    output: Matrix

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        mixed = ops.gated_convolve(ops.linear(x, self.input), self.convolution, layer, batch, bias=self.bias)
        return ops.linear(mixed, self.output)


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    rotary: ClassVar[None] = None

    input: Matrix  # makes the gate, then the convolution's input, then dt
    convolution: Vector
    bias: Vector | None
    scan: Scan
    cache: StateSpec
    norm: Norm
    output: Matrix

    def __call__(self, ops: Ops[Array], x: Array, angles: Array | None, layer: CacheLayer, batch: Batch) -> Array:
        projected, inner = ops.linear(x, self.input), self.cache.value_heads * self.cache.value_dim
        xbc = ops.convolve(projected, self.convolution, layer, batch, bias=self.bias, first=inner)
        gated = ops.selective_scan(xbc, projected, self.scan, layer, batch)
        return ops.linear(ops.add_norm(gated, None, self.norm), self.output)


def _taps(module: str, spec: StateSpec) -> Vector:
    checks.integer("The convolution's kernel size in config.json", spec.taps, 2, 256)
    return replace(Vector.of(f"{module}.weight", spec.channels * spec.taps), shape=(spec.channels, 1, spec.taps))


def short_convolution_of(name: str, width: int, taps: int, *, bias: bool) -> ShortConvolution:
    spec = StateSpec.of_convolution(width, taps)
    return ShortConvolution(
        input=Matrix.of({f"{name}.in_proj": 3 * width}, width, bias),
        convolution=_taps(f"{name}.conv", spec),
        bias=Vector.of(f"{name}.conv.bias", width) if bias else None,
        cache=spec,
        output=Matrix.of({f"{name}.out_proj": width}, width, bias),
    )


def mamba2_of(
    name: str, width: int, spec: StateSpec, *, eps: float, step_limits: Any, bias: bool, convolution_bias: bool
) -> Mamba2:
    """`step_limits` is time_step_limit as config.json has it."""
    heads, inner = spec.value_heads, spec.value_heads * spec.value_dim
    if heads % spec.key_heads:
        checks.refuse("The number of Mamba heads in config.json", "a multiple of their groups", heads)
    vectors = (Vector.of(f"{name}.{part}", heads) for part in ("A_log", "dt_bias", "D"))
    return Mamba2(
        input=Matrix.of({f"{name}.in_proj": inner + spec.channels + heads}, width, bias),
        convolution=_taps(f"{name}.conv1d", spec),
        bias=Vector.of(f"{name}.conv1d.bias", spec.channels) if convolution_bias else None,
        scan=Scan(next(vectors), next(vectors), next(vectors), _step_range(step_limits)),
        cache=spec,
        norm=replace(Norm.rms(f"{name}.norm", inner, eps), groups=spec.key_heads),
        output=Matrix.of({f"{name}.out_proj": width}, inner, bias),
    )


def _step_range(given: Any) -> tuple[float, float]:
    name = "time_step_limit in config.json"
    if len(limits := checks.listed(name, given or (0, _LARGEST_STEP))) != 2:
        checks.refuse(name, "two numbers", given)
    least, largest = limits
    if largest in (None, {"__float__": "Infinity"}):  # as strict JSON and as transformers 5 write infinity
        largest = _LARGEST_STEP
    least = checks.number(name, least, 0, _LARGEST_STEP)
    return least, min(checks.number(name, largest, least, float("inf")), _LARGEST_STEP)
