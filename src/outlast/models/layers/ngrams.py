"""Qwen4's per-layer embeddings (PLE): hashed n-grams of the tokens, which are added to every residual stream."""

import itertools
import math
from dataclasses import dataclass

from outlast.backends.batch import Batch, CacheLayer, StateSpec
from outlast.backends.protocol import Array, NgramHash, Ops
from outlast.backends.weights import Matrix, Norm, Vector

USUAL_SEED = 1234
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


@dataclass(frozen=True, kw_only=True)
class NgramBlock:
    hashing: NgramHash
    table: Matrix
    key: Matrix  # one for each stream
    value: Matrix
    query_norm: Norm
    key_norm: Norm
    convolution_norm: Norm
    convolution: Vector
    dilation: int

    @property
    def cache(self) -> StateSpec:
        taps = self.convolution.size // self.key.outputs
        return StateSpec.of_convolution(self.key.outputs, (taps - 1) * self.dilation + 1)

    @property
    def history(self) -> StateSpec:
        """The last tokens."""
        return StateSpec.of_convolution(1, len(self.hashing.multipliers))

    def __call__(self, ops: Ops[Array], streams: Array, layer: CacheLayer, batch: Batch) -> Array:
        """Returns the update to the streams."""
        embedded = ops.embed_ngrams(self.table, self.hashing, layer, batch)
        keys = ops.add_norm(ops.linear(embedded, self.key), None, self.key_norm)
        update = ops.gate_by_match(ops.add_norm(streams, None, self.query_norm), keys, ops.linear(embedded, self.value))
        normed = ops.add_norm(update, None, self.convolution_norm)
        ops.add(update, ops.convolve(normed, self.convolution, layer, batch, dilation=self.dilation))
        return update


def primes_from(least: int, count: int) -> tuple[int, ...]:
    numbers = itertools.count(max(least, 2))
    return tuple(itertools.islice((n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1))), count))


def odd_multipliers(seed: int, count: int, vocab_size: int) -> tuple[int, ...]:
    """Random odd numbers whose product with any token id fits an int64."""
    choices = (2**63 - 1) // vocab_size // 2
    return tuple(_split_mix(seed, 2 + at) % choices * 2 + 1 for at in range(count))


def _split_mix(seed: int, number: int) -> int:
    """That output of the SplitMix64 generator, counted from 1."""
    bits = (seed + number * _GOLDEN_GAMMA) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits
