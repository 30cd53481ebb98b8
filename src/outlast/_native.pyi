import enum
from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Segments: TypeAlias = Sequence[tuple[PackedMatrix, int]]
_Linears: TypeAlias = Sequence[tuple[_Segments, _Array | None]]

CACHE_BLOCK_TOKENS: int
CACHE_DIM_MULTIPLE: int
GATED_MULTIPLE: int
HUGE_PAGE_BYTES: int
MAX_HEAD_DIM: int
NON_FINITE_LOGITS: int
NO_TOKEN_ALLOWED: int
INT4_GROUP: int
STATE_STRIP: int

def instruction_sets() -> dict[str, bool]: ...
def create_memory_file(name: str, /) -> int: ...
def seal_memory_file(fd: int, /) -> None: ...
def map_file(fd: int, size: int, /, writable: bool) -> _Array: ...
def allocate_huge_page(memory: _Array, /) -> bool: ...
def record_signal_origin(signal: int, cell: memoryview, /) -> None: ...

class ScaleKind(Enum):
    FLOAT = 0
    SHORT = 1
    HALF = 2
    EXPONENT = 3
    INTEGER = 4
    FP8 = 5

class WeightFormat:
    def __init__(
        self, bits: int, group: int = 0, scale: ScaleKind = ..., table: Sequence[int] = (), minimums: bool = False, /
    ) -> None: ...

class PackedMatrix:
    def __init__(
        self,
        memory: _Array,
        outputs: int,
        inputs: int,
        format: WeightFormat,
        order: _Array | None = None,
        input_scales: _Array | None = None,
        /,
    ) -> None: ...

class Device:
    def __init__(self, instruction_set: str, threads: int, progress: memoryview, /) -> None: ...
    def matrix_bytes(self, outputs: int, inputs: int, format: WeightFormat, /) -> int: ...
    def pack(self, matrix: PackedMatrix, first_row: int, source: _Array, /) -> None: ...
    def pack_integers(self, matrix: PackedMatrix, first_row: int, /, *integer_rows: _Array | None) -> None: ...
    def round_rows(self, source: _Array, bits: int, values: _Array, zeros: _Array, scales: _Array, /) -> None: ...
    def trace(self, into: _Array | None, /) -> None: ...
    def take_kernel_seconds(self) -> dict[str, float]: ...
    def sample(
        self, logits: _Array, rows: Sequence[object], /
    ) -> list[tuple[int, tuple[float, int, list[int], list[float]] | None]]: ...

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    quick_gelu = 3
    sigmoid = 4
    relu2 = 5

class SigmoidRouting:
    def __init__(self, groups: int, top_groups: int, renormalizes: bool, eps: float, scale: float, /) -> None: ...

class AttentionParams:
    def __init__(self, scale: float, soft_cap: float, window: int, /) -> None: ...

class EncoderAttention:
    def __init__(self, heads: int, kv_heads: int, head_dim: int, scale: float, reach: int, /) -> None: ...

class StepStates:
    def __init__(self, slots: _Array, row_starts: _Array, sources: _Array, saves: _Array, /) -> None: ...

class StepSequences:
    def __init__(self, row_starts: _Array, context_lengths: _Array, block_tables: _Array, /) -> None: ...

class Norm:
    def __init__(self, weight: _Array, bias: _Array | None, eps: float, centered: bool, groups: int, /) -> None: ...

class LoraSlots:
    def assign(self, slot: int, terms: Sequence[tuple[PackedMatrix, PackedMatrix, int]], /) -> None: ...

class Program:
    def __init__(self, device: Device, /, eager: bool) -> None: ...
    def run_only(self, index: int, rows: int, /) -> None: ...
    def run(self, rows: int, /) -> None: ...
    def embed(self, table: PackedMatrix, token_ids: _Array, scale: float, out: _Array, /) -> None: ...
    def gather(self, x: _Array, indices: _Array, out: _Array, /) -> None: ...
    def columns(self, x: _Array, runs: Sequence[tuple[int, int]], out: _Array, /) -> None: ...
    def join(self, parts: Sequence[_Array], out: _Array, /) -> None: ...
    def overlay(self, x: _Array, features: _Array, chosen: _Array, adds: bool, /) -> None: ...
    def linear(
        self, x: _Array, weights: _Segments, bias: _Array | None, activation: Activation | None, out: _Array, /
    ) -> None: ...
    def head_linear(self, x: _Array, heads: Sequence[PackedMatrix], out: _Array, /) -> None: ...
    def adapt(self, x: _Array, low_ranks: LoraSlots, slots: _Array, out: _Array, /) -> None: ...
    def route(self, logits: _Array, renormalizes: bool, scales: _Array | None, routes: _Array, /) -> None: ...
    def route_by_sigmoid(
        self, logits: _Array, rule: SigmoidRouting, bias: _Array | None, routes: _Array, /
    ) -> None: ...
    def experts(
        self,
        x: _Array,
        routes: _Array,
        up: _Linears,
        down: _Linears,
        activation: Activation,
        steepness: float,
        limit: float,
        out: _Array,
        /,
    ) -> None: ...
    def add(self, residual: _Array, update: _Array, /) -> None: ...
    def add_norm(self, residual: _Array, update: _Array | None, norm: Norm, out: _Array, /) -> None: ...
    def activate(self, x: _Array, kind: Activation, out: _Array, /) -> None: ...
    def gate(self, x: _Array, kind: Activation, values: _Array, out: _Array, /) -> None: ...
    def scale(self, x: _Array, factor: float, /) -> None: ...
    def soft_cap(self, x: _Array, cap: float, /) -> None: ...
    def rotary_angles(
        self,
        positions: _Array,
        frequencies: _Array,
        axes: _Array,
        amplitude: float,
        query_growth: float,
        query_period: int,
        out: _Array,
        /,
    ) -> None: ...
    def rotate_and_store(
        self,
        qkv: _Array,
        query_norm: Norm | None,
        key_norm: Norm | None,
        value_norm: Norm | None,
        angles: _Array | None,
        cache: _Array,
        head_dim: int,
        slots: _Array,
        queries: _Array,
        /,
    ) -> None: ...
    def store_latents(
        self,
        queries: _Array,
        latents: _Array,
        norm: Norm,
        angles: _Array,
        is_interleaved: bool,
        cache: _Array,
        slots: _Array,
        absorbed: _Array,
        /,
    ) -> None: ...
    def attention(
        self,
        queries: _Array,
        cache: _Array,
        head_dim: int,
        sequences: StepSequences,
        rule: AttentionParams,
        visible_ends: _Array | None,
        sinks: _Array | None,
        out: _Array,
        /,
    ) -> None: ...
    def encoder_attention(
        self,
        qkv: _Array,
        query_norm: Norm | None,
        key_norm: Norm | None,
        angles: _Array | None,
        rule: EncoderAttention,
        biases: _Array | None,
        row_starts: _Array,
        out: _Array,
        /,
    ) -> None: ...
    def select_groups(
        self,
        projected: _Array,
        query_norm: Norm,
        key_norm: Norm,
        angles: _Array,
        group_tokens: int,
        pooled_keys: _Array,
        slots: _Array,
        history: StepStates,
        sequences: StepSequences,
        groups: _Array,
        /,
    ) -> None: ...
    def sparse_attention(
        self,
        queries: _Array,
        cache: _Array,
        head_dim: int,
        sequences: StepSequences,
        scale: float,
        groups: _Array,
        group_tokens: int,
        out: _Array,
        /,
    ) -> None: ...
    def embed_ngrams(
        self,
        table: PackedMatrix,
        token_ids: _Array,
        multipliers: _Array,
        sizes: _Array,
        boundary_id: int,
        history: StepStates,
        out: _Array,
        /,
    ) -> None: ...
    def mix_streams(self, logits: _Array, streams: _Array, out: _Array, /) -> None: ...
    def add_to_streams(self, streams: _Array, logits: _Array, update: _Array, /) -> None: ...
    def gate_by_match(self, queries: _Array, keys: _Array, values: _Array, out: _Array, /) -> None: ...
    def selective_scan(
        self,
        xbc: _Array,
        projected: _Array,
        a_log: _Array,
        dt_bias: _Array,
        skips: _Array,
        step_range: tuple[float, float],
        groups: int,
        states: StepStates,
        out: _Array,
        /,
    ) -> None: ...
    def convolve(
        self,
        x: _Array,
        first: int,
        is_gated: bool,
        weights: _Array,
        bias: _Array | None,
        dilation: int,
        states: StepStates,
        out: _Array,
        /,
    ) -> None: ...
    def delta_rule(
        self,
        qkv: _Array,
        gates: _Array,
        a_log: _Array,
        dt_bias: _Array,
        key_heads: int,
        states: StepStates,
        out: _Array,
        /,
    ) -> None: ...
