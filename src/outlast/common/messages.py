"""What the engine and the worker say to each other. Both ends are always the same version."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

BLOCK_TOKENS = 16
"""Tokens in one block of the KV cache, and so the grain of prefix caching."""


class StoredTensor(Struct, frozen=True, array_like=True):
    path: str
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class ModelSource(Struct, frozen=True):
    """A model resolved to local files and plain data."""

    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    family: str = ""  # an import path
    max_model_len: int | None = None  # once it is settled; some models scale their positions by it
    is_dummy: bool = False  # its weights are random, and it has no tensors


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """The first message to a worker."""

    model: ModelSource
    backend: Literal["native", "torch", "cuda"]
    dtype: str
    quantization: str | None
    instruction_set: str | None
    threads: int
    cpus: tuple[int, ...] = ()  # to bind to; empty for any
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    max_adapters: int = 0  # in one step
    memory_bytes: int  # all of the host's that the worker may take
    gpu_share: float = 1.0  # of the card's memory
    uses_graphs: bool = True
    speculates: bool = True
    cache_bytes: int | None  # as the user asked
    cache_blocks: int | None = None  # settled by the first worker, and then kept
    state_share: float = 1.0  # of the slots that would fit; less once memory has run out
    least_step_tokens: int = 1  # what max_step_tokens may shrink to then


class Sampling(Struct, frozen=True):
    """How a token is drawn from logits."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    allowed_token_ids: tuple[int, ...] = ()
    logit_bias: dict[int, float] = {}
    scores_adjusted: bool = False  # logprobs follow bias, penalties and masks; for temperature 0 only


class Adapter(Struct, frozen=True):
    """A LoRA adapter's folder, as it was when its stamp was taken."""

    folder: str
    stamp: bytes


class Tile(Struct, frozen=True, kw_only=True):
    """What a vision tower takes in one pass: a picture or a part of one. Its features stand in for some tokens."""

    start: int  # in the prompt
    grid: tuple[int, int]  # the rows and columns of its tokens
    pixels: bytes  # one byte each
    shape: tuple[int, ...]  # ends with channels, height and width
    scales: tuple[float, ...]  # a channel's value is pixel * scale + offset
    offsets: tuple[float, ...]
    digest: bytes  # of its grid, pixels and shape

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


class Rules(Struct, frozen=True, kw_only=True):
    """What holds for a sequence from start to end. Lengths count the prompt too."""

    prompt_length: int
    max_length: int
    has_max_tokens: bool = True  # or only the context limits it
    min_length: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    early_banned_ids: tuple[int, ...] = ()  # until min_length
    bad_words: tuple[tuple[int, ...], ...] = ()
    grammar: str | None = None  # as llguidance reads it, and known to compile
    sampling: Sampling = Sampling()
    seed: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_salt: bytes = b""  # covers the adapter too
    adapter: Adapter | None = None
    tiles: tuple[Tile, ...] = ()


class Add(Struct, tag=True):
    """Run this sequence on from these tokens. Admission and replay are the same message."""

    sequence_id: int
    token_ids: list[int]
    rules: Rules
    scored: int = 0  # prompt positions whose logprobs the engine already has
    alone_until: int = 0  # a suspect shares no step until it has computed this many tokens


class Abort(Struct, tag=True):
    sequence_id: int


Commands: TypeAlias = list[Add | Abort]


class Vocabulary(Struct):
    """What grammars are matched against. A worker gets it before its first grammar."""

    tokenizer_json: str
    size: int  # the larger of the model's and the tokenizer's
    eos_token_ids: list[int]


class Score(Struct, array_like=True):
    """A token's logprob and rank, and the most likely tokens, best first."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Update(Struct, array_like=True):
    """What one step did for one sequence."""

    sequence_id: int
    token_ids: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []
    cached_tokens: int = 0
    finished: bool = False
    error: str | None = None
    input_at_fault: bool = False


class Load(Struct, array_like=True):
    """The worker's state after a step, and its counts since the step before."""

    running: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    prompt_tokens: int = 0  # computed, so without cache hits
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    kernel_seconds: dict[str, float] = {}  # by kind, where the backend times them


class Step(Struct, tag=True, array_like=True):
    updates: list[Update]
    load: Load
    duration_s: float = 0.0


class Ready(Struct, tag=True, array_like=True):
    """The model is loaded and has answered the probe."""

    cache_blocks: int
    description: str
    windows: tuple[int, ...] = (0,)  # of its cache groups


class Loading(Struct, tag=True, array_like=True):
    percent: int  # of the weights


class Failed(Struct, tag=True, array_like=True):
    """A worker's last words."""

    message: str
    kind: Literal["input", "memory", "other"]


Report: TypeAlias = Step | Loading | Ready | Failed


class Survey(Struct):
    """What a worker would make of a model. The rates are tokens a second, estimated."""

    description: str
    parameters: int
    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    longest_request: int
    decode_rate: float
    prefill_rate: float
