"""The recurrent layers in plain PyTorch, mostly token by token."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import NO_STATE, Batch, StateSpec
from outlast.backends.torch.device import Device

_Advance: TypeAlias = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # (state, row) -> (next state, output)


def _scan(advance: _Advance, slots: Tensor, batch: Batch, rows: int) -> Tensor:
    results, sequence = [], 0
    for row in range(rows):
        if row == batch.row_starts[sequence]:
            source, sequence = int(batch.state_sources[row]), sequence + 1
            state = torch.zeros_like(slots[0]) if source == NO_STATE else slots[source]
        state, result = advance(state, row)
        results.append(result)
        if (save := int(batch.state_saves[row])) != NO_STATE:
            slots[save] = state
    return torch.stack(results)


def windows(x: Tensor, slots: Tensor, batch: Batch, device: Device) -> Tensor:
    """Returns [rows, taps, width]: each row of `x`, after those before it. A sequence starts after rows of zeros."""
    rows, kept = np.arange(len(x))[:, None], slots.shape[1]
    starts = batch.row_starts[: batch.count_sequences(len(x))]
    sources = device.upload(batch.state_sources[starts])
    earlier = slots[sources].masked_fill(sources[:, None, None] == NO_STATE, 0)
    owners, places = np.searchsorted(starts, rows, "right") - 1, rows + np.arange(-kept, 1)
    in_states = len(x) + (owners + 1) * kept + places - starts[owners]
    result = torch.cat([x, earlier.flatten(0, 1)])[device.upload(np.where(places < starts[owners], in_states, places))]
    saving = np.flatnonzero(batch.state_saves[: len(x)] != NO_STATE)
    slots[device.upload(batch.state_saves[saving])] = result[device.upload(saving), 1:]
    return result


def convolve(x: Tensor, weights: Tensor, slots: Tensor, batch: Batch, dilation: int) -> Tensor:
    def advance(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([earlier, x[row, None].float()])
        return window[1:], (window[::dilation] * weights.view(-1, x.shape[1])).sum(0)

    return _scan(advance, slots, batch, len(x))


def selective_scan(
    inputs: tuple[Tensor, ...], step_range: tuple[float, float], spec: StateSpec, slots: Tensor, batch: Batch
) -> Tensor:
    """`inputs` is (xbc, projected, a_log, dt_bias, skips), as in `Ops.selective_scan`."""
    xbc, projected, a_log, dt_bias, skips = inputs
    rows, heads, inner = len(xbc), spec.value_heads, spec.value_heads * spec.value_dim
    x = xbc[:, :inner].float().view(rows, heads, 1, spec.value_dim)
    both = xbc[:, inner:].float().view(rows, 2, spec.key_heads, 1, spec.key_dim)
    written, read = both.repeat_interleave(heads // spec.key_heads, dim=2).unbind(1)
    steps = functional.softplus(projected[:, -heads:].float() + dt_bias).clamp(*step_range)[..., None, None]
    decays = torch.exp(-a_log.exp()[:, None, None] * steps)

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * decays[row] + written[row].mT * steps[row] * x[row]
        return state, (read[row] @ state + skips[:, None, None] * x[row]).flatten()

    return (_scan(advance, slots, batch, rows) * functional.silu(projected[:, :inner].float())).to(xbc.dtype)


def delta_rule(
    qkv: Tensor, gates: Tensor, a_log: Tensor, dt_bias: Tensor, spec: StateSpec, slots: Tensor, batch: Batch
) -> Tensor:
    rows, keys_end = len(qkv), 2 * spec.key_heads * spec.key_dim
    both = qkv[:, :keys_end].float().view(rows, 2, spec.key_heads, 1, spec.key_dim)
    both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(spec.value_heads // spec.key_heads, dim=2).unbind(1)
    values = qkv[:, keys_end:].float().view(rows, spec.value_heads, 1, spec.value_dim)
    betas, dts = gates.float().chunk(2, dim=1)
    decays = torch.exp(-a_log.exp() * functional.softplus(dts + dt_bias))[..., None, None]
    betas = betas.sigmoid()[..., None, None]

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * decays[row]
        state = state + keys[row].mT * betas[row] * (values[row] - keys[row] @ state)
        return state, (queries[row] @ state).flatten() * spec.key_dim**-0.5

    return _scan(advance, slots, batch, rows).to(qkv.dtype)
