"""What a backend provides. `Array` is its own kind of [rows, width] activations, opaque to everyone else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from outlast.backends.batch import Batch, CacheGroup, CacheLayer, Indices
from outlast.backends.weights import Matrix, Vector, Weight, WeightReader
from outlast.common.messages import Sampling, Score

Array = TypeVar("Array")
Array_co = TypeVar("Array_co", covariant=True)


class Ops(Protocol[Array]):
    """Model code calls these and never branches on a buffer's values, so one pass can be replayed."""

    def embed(self, table: Matrix, token_ids: Indices) -> Array: ...

    def gather(self, x: Array, rows: Indices) -> Array: ...

    def linear(self, x: Array, weights: Matrix) -> Array: ...

    def add_rms_norm(self, residual: Array, update: Array | None, weight: Vector, eps: float) -> Array:
        """Adds `update` to `residual` in place, and returns the sum normalized."""

    def gated_silu(self, gate_up: Array) -> Array:
        """silu(first half) * second half."""

    def rotary_angles(self, positions: Indices, frequencies: NDArray[np.float32]) -> Array:
        """For each row, the cosine of position * frequency for each frequency, then the sines."""

    def rotate_and_store(self, qkv: Array, angles: Array, layer: CacheLayer, batch: Batch) -> Array:
        """Rotates queries and keys, writes keys and values to their slots, and returns the queries."""

    def attention(self, queries: Array, layer: CacheLayer, batch: Batch, scale: float) -> Array:
        """Causal attention. It reads keys and values from the cache alone, this step's included."""


class Recording(Protocol[Array_co]):
    @property
    def output(self) -> Array_co:
        """The last run's result. Another recording may use it as an input."""

    def run(self, rows: int) -> None: ...


@dataclass(slots=True)
class Draw:
    """What to do with one row of logits."""

    settings: Sampling
    uniform: float = 0.0  # in [0, 1): where the draw falls in the probability mass, taken in token order
    history: Sequence[int] = ()  # an int32 buffer, for the penalties
    prompt_length: int = 0
    banned_token_ids: Sequence[int] = ()
    logprobs: int | None = None  # how many of the best tokens to score beside the drawn one
    given_token_id: int | None = None  # scored in place of a draw


class DrawFailure(Enum):
    NON_FINITE_LOGITS = "The model produced logits that are not finite (NaN or infinity) for this request."
    NO_TOKEN_ALLOWED = "No token is left to choose: allowed_token_ids, bad_words and min_tokens exclude them all."


Drawn: TypeAlias = tuple[int, Score | None] | DrawFailure


class LastingMemory(NamedTuple):
    """A cache group's memory, where it outlives the worker. Both have a row of bytes for each block."""

    blocks: NDArray[np.uint8]
    records: NDArray[np.uint8]


RECORD_BYTES = 64


class Backend(Protocol[Array]):
    description: str

    def weight_bytes(self, weights: Sequence[Weight]) -> int: ...

    def load_weights(self, weights: Sequence[Weight], open_reader: Callable[[], WeightReader]) -> None:
        """Opens the checkpoint only if an earlier worker has not left the weights behind."""

    def cache_block_bytes(self, group: CacheGroup) -> int: ...

    def allocate_cache(self, groups: Sequence[CacheGroup], blocks: int) -> Sequence[LastingMemory | None]: ...

    def record(self, function: Callable[[Ops[Array]], Array], max_rows: int) -> Recording[Array]: ...

    def sample(self, logits: Array, draws: list[Draw]) -> list[Drawn]:
        """Applies bias, penalties and masks, then temperature, min-p, top-k and top-p. Ties are kept.

        Scores describe the logits as they came, unless the settings say otherwise.
        """
