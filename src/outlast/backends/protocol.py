"""The interface of a backend. `Array` is the backend's own type of [rows, width] activations, opaque to callers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, Floats, Indices, StateSpec
from outlast.backends.weights import LoraWeights, Matrix, Norm, Vector, Weight, WeightReader
from outlast.common.ipc.sequence_params import Sampling, Score

Array = TypeVar("Array")
Array_co = TypeVar("Array_co", covariant=True)

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "relu2"]


@dataclass(frozen=True)
class Rotary:
    """RoPE, NeoX style: dimension i of a head pairs with i + len(frequencies). Later dimensions are not rotated."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]  # M-RoPE: for each pair, which of a token's three positions rotates it
    amplitude: float = 1.0  # multiplies the cosines and sines
    short_context: int = 0  # LongRoPE, if not 0: all tokens of a longer sequence use `long_frequencies`
    long_frequencies: tuple[float, ...] = ()
    # Llama 4's attention temperature: a query is multiplied by 1 + query_growth * log(1 + position // query_period).
    query_growth: float = 0.0
    query_period: int = 1


class ClampedGate(NamedTuple):
    """gpt-oss's SwiGLU, on interleaved gates and values: (value + 1) * gate * sigmoid(steepness * gate)."""

    steepness: float
    limit: float  # clamps the value on both sides, and the gate from above


@dataclass(frozen=True, eq=False)
class Experts:
    """The experts of an MoE layer: MLPs of one shape. Each row is routed to `top_k` of them."""

    up: tuple[Matrix, ...]
    activation: Activation | ClampedGate
    down: tuple[Matrix, ...]
    top_k: int

    @property
    def is_gated(self) -> bool:
        return self.up[0].outputs == 2 * self.down[0].inputs


@dataclass(frozen=True, kw_only=True)
class SigmoidRouting:
    """DeepSeek-V3's router. An expert's weight is the sigmoid of its logit, and it is chosen by that plus its bias."""

    bias: Vector | None
    renormalizes: bool  # divides the chosen weights by their sum plus `eps`
    scale: float  # then multiplies them
    eps: float = 1e-20
    groups: int = 1  # of adjacent experts. Only the `top_groups` whose two best add up to the most are considered
    top_groups: int = 1


@dataclass(frozen=True)
class Latents:
    """How latent attention gets keys and values from a token's latent vector."""

    norm: Norm
    up: Matrix  # must be `absorbed`
    is_interleaved: bool  # RoPE pairs each even dimension with the next


@dataclass(frozen=True)
class Scan:
    """Mamba-2's constants. Each vector has one value per head."""

    a_log: Vector
    dt_bias: Vector
    skips: Vector  # D
    step_range: tuple[float, float]


@dataclass(frozen=True)
class RelativeBias:
    """A learned addition to each attention score, by the head and by how far apart the two tokens are."""

    table: Vector  # [head, bucket]
    buckets: tuple[int, ...]  # by the query's position less the key's, with 0 in the middle


@dataclass(frozen=True, kw_only=True)
class Bidirectional:
    """How an encoder's layer attends."""

    kv_heads: int
    head_dim: int
    scale: float
    reach: int = 0  # the tokens that a query sees to each side; 0 for all
    norms: tuple[Norm, ...] = ()  # for the heads of queries and of keys, or none
    bias: RelativeBias | None = None


class NgramHash(NamedTuple):
    """An n-gram's hash is the XOR of its token ids, each times a multiplier. Each head looks it up modulo its own size.

    The heads are split evenly among the lengths from 2 up, and their rows follow each other in one table.
    """

    multipliers: tuple[int, ...]  # for the token itself, then for those before it
    sizes: tuple[int, ...]
    boundary_id: int  # stands for all that precedes its own last occurrence, or the start of the sequence


class Ops(Protocol[Array]):
    """The ops that a decoder is written in. Model code must not branch on values, so that a pass can be replayed."""

    def embed(self, table: Matrix, token_ids: Indices, scale: float = 1.0) -> Array: ...

    def embed_ngrams(self, table: Matrix, hashing: NgramHash, layer: CacheLayer, batch: Batch) -> Array:
        """Returns each head's embedding of the n-gram that ends with the row's token. The layer needs a history."""

    def gather(self, x: Array, rows: Indices) -> Array:
        """Selects rows of `x`. If `rows` is [n, k], each output row is k rows concatenated."""

    def columns(self, x: Array, runs: tuple[range, ...]) -> Array:
        """Selects these ranges of columns, and concatenates them."""

    def join(self, parts: Sequence[Array]) -> Array:
        """Concatenates the parts along their columns."""

    def overlay(self, x: Array, features: Floats, chosen: Indices, *, adds: bool = False) -> None:
        """Overwrites each row of `x` where `chosen` is nonzero with that row of `features`, or adds it if `adds`."""

    def linear(self, x: Array, weights: Matrix) -> Array: ...

    def gated_linear(self, x: Array, weights: Matrix, kind: Activation) -> Array:
        """A linear layer, then a gated `activate`, which a backend may fuse."""

    def activated_linear(self, x: Array, weights: Matrix, kind: Activation) -> Array:
        """The same with no gate."""

    def route(self, logits: Array, top_k: int, *, renormalizes: bool, scales: Vector | None = None) -> Array:
        """The MoE router: returns each row's `top_k` largest softmax weights, followed by their experts' indices.

        With `renormalizes` the weights are made to sum to 1. Then each is multiplied by its expert's `scales` entry.
        """

    def route_by_sigmoid(self, logits: Array, top_k: int, rule: SigmoidRouting) -> Array:
        """Another router, with a result in the same form."""

    def experts(self, x: Array, routes: Array, experts: Experts) -> Array:
        """Runs each row through the experts that `route` chose, and returns their weighted sum."""

    def add(self, residual: Array, update: Array) -> None: ...

    def add_norm(self, residual: Array, update: Array | None, norm: Norm) -> Array:
        """Adds `update` to `residual` in place, and returns the sum normalized in groups of the norm's size."""

    def activate(self, x: Array, kind: Activation, *, gated: bool = False) -> Array:
        """Returns activation(x), or activation(first half) * second half if `gated`."""

    def gate(self, x: Array, kind: Activation, values: Array) -> Array:
        """Returns activation(x) * values. An `x` with one column is broadcast."""

    def mix_streams(self, logits: Array, streams: Array, count: int) -> Array:
        """Returns the sum of the `count` equal runs of columns in sigmoid(logits) * streams."""

    def add_to_streams(self, streams: Array, logits: Array, update: Array) -> None:
        """Adds 2 * sigmoid(logit) * update to each stream in place. `logits` has a column for each."""

    def gate_by_match(self, queries: Array, keys: Array, values: Array) -> Array:
        """For each stream of `queries` and `keys`, returns sigmoid(sign(m) * sqrt(max(abs(m), 1e-6))) * values.

        m is their dot product, divided by the square root of their width.
        """

    def scale(self, x: Array, factor: Vector) -> None:
        """Multiplies `x` in place by `factor`, which holds one number."""

    def soft_cap(self, x: Array, cap: float) -> None:
        """Replaces `x` in place with cap * tanh(x / cap)."""

    def rotary_angles(self, positions: Indices, rotary: Rotary, is_long: Indices | None = None) -> Array:
        """Returns RoPE's table for [rows, 3] positions: cos(position * frequency) for each frequency, then the sines.

        Rows where `is_long` is nonzero use the long frequencies, if there are any. With a `query_growth`, one more
        column holds the queries' factor.
        """

    def rotate_and_store(
        self, qkv: Array, angles: Array | None, layer: CacheLayer, batch: Batch, norms: tuple[Norm, ...] = ()
    ) -> Array:
        """Normalizes each head, applies RoPE, writes keys and values to the KV cache, and returns the queries.

        `norms` apply to queries, keys and values, in that order, and may be fewer. A borrowing layer has only queries.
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
        """Paged attention over the KV cache, within the layer's window, and causal unless `is_bidirectional`.

        A head's attention sink is the score of one extra token whose value is zero.
        """

    def encoder_attention(self, qkv: Array, angles: Array | None, rule: Bidirectional, batch: Batch) -> Array:
        """Normalizes each head, applies RoPE, and attends within each sequence, with no cache. It may change `qkv`."""

    def sparse_attention(
        self,
        queries: Array,
        projected: Array,
        angles: Array,
        norms: tuple[Norm, Norm],
        layer: CacheLayer,
        batch: Batch,
        scale: float,
    ) -> Array:
        """Causal attention to a row's `top_k` best groups of tokens, and to those after its last complete group.

        A row of `projected` is the indexer's queries, then its key. A group's pooled key is the mean of its keys, with
        the RoPE of its first token. `norms` apply to those queries and means, before RoPE. A group's score is the sum
        over heads of relu(query @ pooled key), and the earlier group wins a tie. The layer needs a history.
        """

    def latent_attention(
        self,
        queries: Array,
        latents: Array,
        angles: Array,
        rule: Latents,
        layer: CacheLayer,
        batch: Batch,
        scale: float,
    ) -> Array:
        """Caches `latents`, and attends. A row of them, and each head of `queries`, ends with the dimensions to rotate.

        No key or value is ever expanded: each query is taken into the latent space, and each result out of it.
        """

    def convolve(
        self,
        x: Array,
        weights: Vector,
        layer: CacheLayer,
        batch: Batch,
        *,
        bias: Vector | None = None,
        first: int = 0,
        dilation: int = 1,
    ) -> Array:
        """A causal depthwise convolution, followed by SiLU. `weights` is laid out as [tap, channel].

        Its channels are the columns of `x` from `first` on.
        """

    def gated_convolve(
        self, x: Array, weights: Vector, layer: CacheLayer, batch: Batch, *, bias: Vector | None = None
    ) -> Array:
        """Returns c * convolution(b * u), with no SiLU. A row of `x` is b, c and u."""

    def selective_scan(self, xbc: Array, projected: Array, rule: Scan, layer: CacheLayer, batch: Batch) -> Array:
        """Mamba-2. A row of `xbc` is x, B and C. A row of `projected` starts with z, and ends with each head's dt:

        step = clamp(softplus(dt + dt_bias)); S = S * exp(-exp(a_log) * step) + outer(B, step * x)

        Each token's output is (C @ S + D * x) * silu(z).
        """

    def delta_rule(
        self, qkv: Array, gates: Array, a_log: Vector, dt_bias: Vector, layer: CacheLayer, batch: Batch
    ) -> Array:
        """The gated delta rule. A row of `gates` is b for each value head, then a. With q and k L2-normalized:

        S *= exp(-exp(a_log) * softplus(a + dt_bias)); S += outer(k, sigmoid(b) * (v - k @ S))

        Each token's output is q @ S / sqrt(key_dim).
        """


class TowerOps(Ops[Array], Protocol[Array]):
    """The ops that a vision encoder is written in. They run eagerly, on all the rows of their inputs."""

    def array(self, values: Floats) -> Array: ...

    def values(self, x: Array) -> Floats: ...

    def vector(self, weight: Vector) -> Floats: ...

    def clamp(self, x: Array, low: float, high: float) -> Array: ...

    def dense_attention(self, qkv: Array, angles: Array | None, heads: int, spans: Sequence[int]) -> Array:
        """Bidirectional attention with no KV cache, within each span. `spans` has the spans' lengths in rows."""


class Recording(Protocol[Array_co]):
    @property
    def output(self) -> Array_co:
        """The last run's result. Another recording may use it as an input."""

    def run(self, rows: int) -> None: ...


@dataclass(slots=True)
class SamplingRow:
    """The sampler's inputs for one row of logits."""

    settings: Sampling
    uniform: float = 0.0  # in [0, 1): the random number at which the CDF, in token order, is inverted
    history: Sequence[int] = ()  # an int32 buffer, for the penalties
    prompt_length: int = 0
    banned_token_ids: Sequence[int] = ()
    logprobs: int | None = None  # how many top logprobs to return beside the sampled token's
    given_token_id: int | None = None  # score this token instead of sampling, as for prompt logprobs
    mask: bytes | None = None  # token i is allowed if bit i % 8 of byte i // 8 is set
    scored_token_ids: Sequence[int] = ()  # score these instead of the top tokens; `logprobs` is then 0


class SamplingFailure(Enum):
    NON_FINITE_LOGITS = "The model produced logits that are not finite (NaN or infinity) for this request."
    NO_TOKEN_ALLOWED = "No token is left to choose: allowed_token_ids, bad_words, min_tokens or a grammar exclude all."


Sampled: TypeAlias = tuple[int, Score | None] | SamplingFailure


class CacheMemory(NamedTuple):
    """Cache memory that outlives the worker. Both arrays have one row of bytes per KV block or state slot."""

    blocks: NDArray[np.uint8]
    records: NDArray[np.uint8]


RECORD_BYTES = 64


class Traits(NamedTuple):
    logit_rows: int = 64  # logits are computed this many rows at a time, to bound the memory of prompt logprobs
    overlaps: bool = False  # async scheduling: a step can start before the previous step's tokens are read
    defers_last_mlp: bool = False  # it runs with the head, on the rows that need logits. A GPU's graph keeps it
    gpu_memory_bytes: int | None = None  # GPU memory for the weights, KV cache and activations; None on a CPU
    step_bytes: int = 0  # the GPU memory that the largest step takes, once that has been measured
    # Marks the work that is queued on the device so far, and returns a function that waits for it.
    fence: Callable[[], Callable[[], object]] = lambda: lambda: None


class Backend(Protocol[Array]):
    description: str
    traits: Traits

    def weight_bytes(self, weights: Sequence[Weight], reader: WeightReader) -> int: ...

    def load_weights(self, weights: Sequence[Weight], reader: WeightReader) -> None:
        """Loads the weights. Reads the checkpoint only if no earlier worker left them in memory."""

    def load_adapter(self, slot: int, terms: Sequence[LoraWeights]) -> None:
        """Loads a LoRA adapter into the slot, replacing any that was there."""

    def cache_block_bytes(self, groups: Sequence[CacheGroup]) -> int:
        """The size of one KV block, which is large enough for any of the groups."""

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> CacheMemory | None: ...

    def state_bytes(self, spec: StateSpec) -> int:
        """The size of one layer's recurrent state for one sequence."""

    def allocate_states(self, specs: Sequence[StateSpec], counts: Sequence[int], slots: int) -> CacheMemory | None:
        """Allocates slots that each hold `counts` states of the `specs`. Must be called after `allocate_cache`."""

    def record(
        self, function: Callable[[Ops[Array]], Array], adapter_slots: Indices | None = None, step: Batch | None = None
    ) -> Recording[Array]:
        """Makes `function` replayable. With `adapter_slots`, each matmul also applies its row's LoRA adapter.

        `step` is given for the forward pass through the layers, which uses the KV cache.
        """

    def encoder_ops(self) -> TowerOps[Array]: ...

    def take_kernel_seconds(self) -> dict[str, float]:
        """Returns the time spent in each kind of kernel since the last call, or {} if kernels are not timed."""

    def sample(self, logits: Array, rows: list[SamplingRow], first: int = 0) -> Iterable[Sampled]:
        """Samples each row after bias, penalties and masks, then temperature, min-p, top-k and top-p. Ties are kept.

        Logprobs are of the raw logits, unless `scores_adjusted` is set. Reading the result may wait for the device.
        `first` is the number of rows sampled earlier in this step. A backend that overlaps steps reads the token id
        ~n, in the next step, as the token sampled from row n.
        """
