"""What a backend provides. `Array` is its own kind of [rows, width] activations, opaque to everyone else."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, Floats, Indices, StateSpec
from outlast.backends.weights import LowRank, Matrix, Norm, Vector, Weight, WeightReader
from outlast.common.ipc.sequence_params import Sampling, Score

Array = TypeVar("Array")
Array_co = TypeVar("Array_co", covariant=True)

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"]


@dataclass(frozen=True)
class Rotary:
    """Dimension i of a head turns with dimension i + len(frequencies). Those past the last pair stay as they are."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]  # for each pair, which of a token's three positions turns it
    amplitude: float = 1.0
    short_context: int = 0  # if not 0, all tokens of a longer sequence turn by `long_frequencies`
    long_frequencies: tuple[float, ...] = ()


class ClampedGate(NamedTuple):
    """On alternating gates and values: (value + 1) * gate * sigmoid(steepness * gate), with both within `limit`."""

    steepness: float
    limit: float  # the gate has no lower one


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated networks of one shape, of which each row takes `top_k`."""

    up: tuple[Matrix, ...]
    activation: Activation | ClampedGate
    down: tuple[Matrix, ...]
    top_k: int


class Ops(Protocol[Array]):
    """A decoder calls these and never branches on a buffer's values, so one pass can be replayed."""

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Array: ...

    def gather(self, x: Array, rows: Indices) -> Array:
        """Where `rows` is [n, k], each k rows are laid side by side."""

    def columns(self, x: Array, runs: tuple[range, ...]) -> Array:
        """Those of each run, side by side."""

    def overlay(self, x: Array, features: Floats, chosen: Indices, *, adds: bool = False) -> None:
        """Replaces the rows for which `chosen` is not zero, or adds to them."""

    def linear(self, x: Array, weights: Matrix) -> Array: ...

    def route(self, logits: Array, top_k: int, *, renormalizes: bool, scales: Vector | None = None) -> Array:
        """For each row, the largest `top_k` of its softmax, and then their experts' numbers.

        Those weights can be made to sum to 1, and are then multiplied by their experts' `scales`.
        """

    def experts(self, x: Array, routes: Array, experts: Experts) -> Array:
        """The weighted sum of each row's own."""

    def add(self, residual: Array, update: Array) -> None: ...

    def add_norm(self, residual: Array, update: Array | None, norm: Norm) -> Array:
        """Adds `update` to `residual` in place, and returns the sum normalized, in runs of the norm's size."""

    def activate(self, x: Array, kind: Activation, *, gated: bool = False) -> Array:
        """If `gated`: activation(first half) * second half."""

    def gate(self, x: Array, kind: Activation, values: Array) -> Array:
        """activation(x) * values. `x` may have one column."""

    def scale(self, x: Array, factor: Vector) -> None:
        """In place, by one number."""

    def soft_cap(self, x: Array, cap: float) -> None:
        """cap * tanh(x / cap), in place."""

    def rotary_angles(self, positions: Indices, rotary: Rotary, is_long: Indices | None = None) -> Array:
        """From [rows, 3] positions: the cosine of position * frequency for each frequency, then the sines.

        Rows for which `is_long` is not zero take the long frequencies, if there are any.
        """

    def rotate_and_store(
        self, qkv: Array, angles: Array | None, layer: CacheLayer, batch: Batch, norms: tuple[Norm, ...] = ()
    ) -> Array:
        """Normalizes each head, rotates the queries and keys, caches keys and values, and returns the queries.

        `norms` are for as many of queries, keys and values as it has. With a borrowed cache there are only queries.
        """

    def attention(
        self,
        queries: Array,
        layer: CacheLayer,
        batch: Batch,
        scale: float,
        soft_cap: float = 0.0,
        *,
        sinks: Vector | None = None,
        is_bidirectional: bool = False,
    ) -> Array:
        """Within the layer's window, and causal unless it sees ahead. It reads keys and values from the cache alone.

        A head's sink is the score of one more token, whose value is zero.
        """

    def convolve(self, x: Array, weights: Vector, layer: CacheLayer, batch: Batch) -> Array:
        """Each channel with its own last values, and then SiLU. The weights lie as [tap, channel]."""

    def delta_rule(
        self, qkv: Array, gates: Array, a_log: Vector, dt_bias: Vector, layer: CacheLayer, batch: Batch
    ) -> Array:
        """`gates` has a strength for each value head, and then a pace. With q and k of length 1, at each token:

        S *= exp(-exp(log_rate) * softplus(pace + bias)); S += outer(k, sigmoid(strength) * (v - k @ S))

        The result is q @ S / sqrt(key_dim).
        """


class TowerOps(Ops[Array], Protocol[Array]):
    """These run at once, on as many rows as their inputs have."""

    def array(self, values: Floats) -> Array: ...

    def values(self, x: Array) -> Floats: ...

    def vector(self, weight: Vector) -> Floats: ...

    def join(self, parts: Sequence[Array]) -> Array:
        """Side by side."""

    def clamp(self, x: Array, low: float, high: float) -> Array: ...

    def dense_attention(self, qkv: Array, angles: Array | None, heads: int, spans: Sequence[int]) -> Array:
        """The rows fall into spans of these lengths, and each row sees the whole of its own."""


class Recording(Protocol[Array_co]):
    @property
    def output(self) -> Array_co:
        """The last run's result. Another recording may use it as an input."""

    def run(self, rows: int) -> None: ...


@dataclass(slots=True)
class SamplingRow:
    """What to do with one row of logits."""

    settings: Sampling
    uniform: float = 0.0  # in [0, 1): where the draw falls in the probability mass, taken in token order
    history: Sequence[int] = ()  # an int32 buffer, for the penalties
    prompt_length: int = 0
    banned_token_ids: Sequence[int] = ()
    logprobs: int | None = None  # how many of the best tokens to score beside the drawn one
    given_token_id: int | None = None  # scored in place of a draw
    mask: bytes | None = None  # token i is allowed if bit i % 8 of byte i // 8 is set
    scored_token_ids: Sequence[int] = ()  # in place of the best tokens; `logprobs` is then 0


class SamplingFailure(Enum):
    NON_FINITE_LOGITS = "The model produced logits that are not finite (NaN or infinity) for this request."
    NO_TOKEN_ALLOWED = "No token is left to choose: allowed_token_ids, bad_words, min_tokens or a grammar exclude all."


Sampled: TypeAlias = tuple[int, Score | None] | SamplingFailure


class CacheMemory(NamedTuple):
    """The cache's memory, where it outlives the worker. Both have a row of bytes for each block, or slot."""

    blocks: NDArray[np.uint8]
    records: NDArray[np.uint8]


RECORD_BYTES = 64


class Traits(NamedTuple):
    logit_rows: int = 64  # logits are made in slices of this many, so that scoring a long prompt takes no more memory
    overlaps: bool = False  # a step can begin before the tokens of the last one have been read
    free_rows: int = 0  # a step with this many takes about as long as with one, and gives each the same bits
    own_memory_bytes: int | None = None  # what a GPU has for the weights, the cache and a step


class Backend(Protocol[Array]):
    description: str
    traits: Traits

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int: ...

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        """Reads the checkpoint only if an earlier worker has not left the weights behind."""

    def load_adapter(self, slot: int, terms: Sequence[LowRank]) -> None:
        """In place of what the slot held."""

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        """Any block can serve any of the groups."""

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> CacheMemory | None: ...

    def state_bytes(self, spec: StateSpec) -> int:
        """Of one layer, in one slot."""

    def allocate_states(self, spec: StateSpec, layers: int, slots: int) -> CacheMemory | None:
        """After the cache."""

    def record(
        self, function: Callable[[Ops[Array]], Array], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Array]:
        """With `adapter_slots`, each product also applies the adapter in its row's slot.

        `step` is for the pass over the layers, which uses the cache.
        """

    def tower_ops(self) -> TowerOps[Array]: ...

    def take_seconds(self) -> dict[str, float]:
        """The time in each kind of kernel since the last call. Empty if they are not timed."""

    def sample(self, logits: Array, draws: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        """Applies bias, penalties and masks, then temperature, min-p, top-k and top-p. Ties are kept.

        Scores describe the logits as they came, unless the settings say otherwise. Reading the result may wait
        for the device. `first` counts the step's earlier draws: a backend that overlaps takes the token id ~n, in
        the next step, for the token of draw n.
        """
