"""Gives a rank its heads of each kind of attention and recurrent layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from outlast.backends.batch import StateSpec
from outlast.backends.shards import Runs, places_of, runs_of
from outlast.backends.weights import Matrix, Vector
from outlast.models.layers.blocks import Attention, DeltaNet, EncoderAttention, NormedAttention
from outlast.models.layers.cache_layout import Mixer
from outlast.models.layers.latent import LatentAttention
from outlast.models.layers.recurrent import Mamba2, ShortConvolution
from outlast.models.layers.sparse import SparseAttention
from outlast.models.sharding.cutter import Cutter, IndivisibleError, scaled, some_outputs, vector_part

_Attention = TypeVar("_Attention", bound=Attention)


def cut_mixer(mixer: Mixer, cutter: Cutter) -> Mixer:
    """Goes by the exact class, since a subclass may mix heads in any way."""
    if type(mixer) not in _RULES:
        raise IndivisibleError(f"Outlast has no rule for splitting a layer of the class {type(mixer).__name__}")
    return _RULES[type(mixer)](mixer, cutter)


def _through(picked: Runs, own: Runs) -> Runs:
    """Finds `own` columns of what a layer picks from a projection, among the projection's outputs."""
    return runs_of(places_of(picked)[places_of(own)]) if picked else own


def _projection(matrix: Matrix, first: Runs, second: Runs = ()) -> tuple[Matrix, Runs, Runs]:
    """Keeps both sets of outputs, and says where each lies then. The first is () if it is all of them in order."""
    rows = np.unique(places_of(first + second))
    first, second = (runs_of(np.searchsorted(rows, places_of(runs))) for runs in (first, second))
    return some_outputs(matrix, runs_of(rows)), () if first == (range(len(rows)),) else first, second


def _taps(convolution: Vector, spec: StateSpec, channels: Runs) -> Vector:
    places = (scaled(run, 1, tap * spec.channels) for tap in range(spec.taps) for run in channels)
    return vector_part(convolution, tuple(places))


def _heads(layer: Attention, cutter: Cutter) -> tuple[range, range]:
    heads = cutter.share(layer.output.inputs // layer.cache.head_dim, "attention heads")
    return heads, cutter.group_share(layer.cache.kv_heads, "KV heads")


def _attention(layer: _Attention, cutter: Cutter) -> _Attention:
    (heads, kv_heads), dim = _heads(layer, cutter), layer.cache.head_dim
    queries, keys_at, values_at = scaled(heads, dim), layer.output.inputs, layer.cache.kv_heads * dim
    stored = [scaled(kv_heads, dim, keys_at + at) for at in (0, values_at) if layer.borrows_from is None]
    gates = _through(layer.gate_columns, (queries,)) if layer.gate_columns else ()
    qkv, qkv_columns, gate_columns = _projection(layer.qkv, _through(layer.qkv_columns, (queries, *stored)), gates)
    return replace(
        layer,
        qkv=qkv,
        qkv_columns=qkv_columns,
        gate_columns=gate_columns,
        sinks=layer.sinks and vector_part(layer.sinks, (heads,)),
        cache=replace(layer.cache, kv_heads=len(kv_heads)),
        output=cutter.after_heads(layer.output),
    )


def _normed_attention(layer: NormedAttention, cutter: Cutter) -> NormedAttention:
    queries, keys = (scaled(heads, layer.cache.head_dim) for heads in _heads(layer, cutter))
    query_norm, key_norm = cutter.norm(layer.query_norm, queries), cutter.norm(layer.key_norm, keys)
    return replace(_attention(layer, cutter), query_norm=query_norm, key_norm=key_norm)


def _encoder_attention(layer: EncoderAttention, cutter: Cutter) -> EncoderAttention:
    own = _attention(layer, cutter)
    if not layer.bias:
        return own
    table = vector_part(layer.bias.table, (cutter.share(layer.bias.table.size, "position biases"),))
    return replace(own, bias=replace(layer.bias, table=table))


def _latent_attention(layer: LatentAttention, cutter: Cutter) -> LatentAttention:
    """All heads read the one latent vector, so every rank computes and caches it."""
    up = layer.latents.up
    assert up.absorbed
    count, heads = up.absorbed.heads, cutter.share(up.absorbed.heads, "attention heads")
    up = replace(
        some_outputs(up, (scaled(heads, up.outputs // count),)), absorbed=up.absorbed._replace(heads=len(heads))
    )
    own = replace(layer, latents=replace(layer.latents, up=up), output=cutter.after_heads(layer.output))
    if layer.query_up:
        norm, queries = layer.query_up
        return replace(own, query_up=(norm, some_outputs(queries, (scaled(heads, queries.outputs // count),))))
    end = layer.qkv.outputs - layer.cache.key_dim
    return replace(own, qkv=some_outputs(layer.qkv, (scaled(heads, end // count), range(end, layer.qkv.outputs))))


def _state_heads(spec: StateSpec, cutter: Cutter) -> tuple[range, range, StateSpec]:
    heads = cutter.share(spec.value_heads, "heads in its recurrent layers")
    keys = cutter.group_share(spec.key_heads, "groups of heads in its recurrent layers")
    return heads, keys, replace(spec, value_heads=len(heads), key_heads=len(keys))


def _delta_net(layer: DeltaNet, cutter: Cutter) -> DeltaNet:
    spec, (heads, keys, own_spec) = layer.cache, _state_heads(layer.cache, cutter)
    width, values, gate = spec.key_heads * spec.key_dim, scaled(heads, spec.value_dim), layer.output_gate
    channels = scaled(keys, spec.key_dim), scaled(keys, spec.key_dim, width), scaled(values, 1, 2 * width)
    in_qkv = () if isinstance(gate, Matrix) else _through(gate, (values,))
    qkv, qkv_columns, in_qkv = _projection(layer.qkv, _through(layer.qkv_columns, channels), in_qkv)
    both = _through(layer.gate_columns, (heads, scaled(heads, 1, spec.value_heads)))
    gates, gate_columns, _ = _projection(layer.gates, both)
    return replace(
        layer,
        qkv=qkv,
        qkv_columns=qkv_columns,
        convolution=_taps(layer.convolution, spec, channels),
        gates=gates,
        gate_columns=gate_columns,
        a_log=vector_part(layer.a_log, (heads,)),
        dt_bias=vector_part(layer.dt_bias, (heads,)),
        cache=own_spec,
        output_gate=some_outputs(gate, (values,)) if isinstance(gate, Matrix) else in_qkv,
        output=cutter.after_heads(layer.output),
    )


def _mamba2(layer: Mamba2, cutter: Cutter) -> Mamba2:
    spec, (heads, groups, own_spec) = layer.cache, _state_heads(layer.cache, cutter)
    inner, values = layer.output.inputs, scaled(heads, spec.value_dim)
    channels = values, *(scaled(groups, spec.key_dim, inner + at) for at in (0, spec.key_heads * spec.key_dim))
    rows = values, *(scaled(run, 1, inner) for run in channels), scaled(heads, 1, inner + spec.channels)
    a_log, dt_bias, skips = (
        vector_part(each, (heads,)) for each in (layer.scan.a_log, layer.scan.dt_bias, layer.scan.skips)
    )
    return replace(
        layer,
        input=some_outputs(layer.input, rows),
        convolution=_taps(layer.convolution, spec, channels),
        bias=layer.bias and vector_part(layer.bias, channels),
        scan=replace(layer.scan, a_log=a_log, dt_bias=dt_bias, skips=skips),
        cache=own_spec,
        norm=cutter.norm(layer.norm, values),
        output=cutter.after_heads(layer.output),
    )


def _short_convolution(layer: ShortConvolution, cutter: Cutter) -> ShortConvolution:
    spec, own = layer.cache, cutter.share(layer.cache.channels, "channels")
    return replace(
        layer,
        input=some_outputs(layer.input, tuple(scaled(own, 1, part * spec.channels) for part in range(3))),
        convolution=_taps(layer.convolution, spec, (own,)),
        bias=layer.bias and vector_part(layer.bias, (own,)),
        cache=StateSpec.of_convolution(len(own), spec.taps),
        output=cutter.after_heads(layer.output),
    )


_RULES: dict[type, Callable[[Any, Cutter], Mixer]] = {
    Attention: _attention,
    SparseAttention: _attention,  # its small indexer stays whole
    NormedAttention: _normed_attention,
    EncoderAttention: _encoder_attention,
    LatentAttention: _latent_attention,
    DeltaNet: _delta_net,
    Mamba2: _mamba2,
    ShortConvolution: _short_convolution,
}
