"""The messages between the engine and the worker. Both ends always run the same version."""

from typing import Literal, TypeAlias

from msgspec import Struct

from outlast.common.fair_queue import Share
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.footprint import Footprint
from outlast.common.ipc.sequence_params import Score, SequenceParams

BLOCK_TOKENS = 16
"""The tokens in one KV cache block, which is also the granularity of prefix caching."""

MAX_DRAFT_TOKENS = 32
"""For one sequence in one step."""


class Add(Struct, tag=True):
    """Starts a sequence from these tokens. A replay after a worker crash uses the same message."""

    sequence_id: int
    token_ids: list[int]
    params: SequenceParams
    scored: int = 0  # prompt positions whose logprobs the engine already has
    alone_until: int = 0  # a sequence suspected of a crash runs alone until it has computed this many tokens
    share: Share = Share()


class Abort(Struct, tag=True):
    sequence_id: int


Commands: TypeAlias = list[Add | Abort]


class Vocabulary(Struct):
    """The tokenizer that grammars are matched against. A worker receives it before the first grammar."""

    tokenizer_json: str
    size: int  # the larger of the model's and the tokenizer's
    eos_token_ids: list[int]
    added_text_ids: list[int]  # added tokens that are ordinary text, such as Gemma's HTML tags


class Update(Struct, array_like=True):
    """One step's output for one sequence."""

    sequence_id: int
    token_ids: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []
    cached_tokens: int = 0
    finished: bool = False
    error: str | None = None
    input_at_fault: bool = False
    preemptions: int = 0  # since its last update
    pooled: bytes = b""  # a pooling sequence's vector, in float32


class Load(Struct, array_like=True):
    """The worker's gauges after a step, and its counters since the previous step."""

    running: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    prompt_tokens: int = 0  # computed ones only, without prefix cache hits
    drafts: list[tuple[int, int]] = []  # for each sequence that had draft tokens: how many, and how many were accepted
    deferred: int = 0  # sequences that wait for their adapter, grammar or vision encoder
    kernel_seconds: dict[str, float] = {}  # by kind of kernel, if the backend times them


class Step(Struct, tag=True, array_like=True):
    updates: list[Update]
    load: Load
    duration_s: float = 0.0


class Ready(Struct, tag=True, array_like=True):
    """The model is loaded and has passed the startup probe."""

    cache_blocks: int
    description: str
    windows: tuple[int, ...] = (0,)  # each cache group's sliding window
    identity: bytes = b""  # of the model
    verdict: Verdict = Verdict()  # of a GPU's self-check
    cpu_layers: int = 0  # whose experts run on the CPU


class Loading(Struct, tag=True, array_like=True):
    percent: int  # of the weights


class Failed(Struct, tag=True, array_like=True):
    """The error that a worker reports just before it exits."""

    message: str
    kind: Literal["input", "memory", "other"]


Report: TypeAlias = Step | Loading | Ready | Failed


class ModelProfile(Struct):
    """A model's memory use on this machine, and its estimated speeds in tokens per second."""

    description: str
    parameters: int
    weight_bytes: int
    cache_tokens: int
    longest_request: int
    decode_rate: float
    prefill_rate: float
    footprint: Footprint
    offloaded: str = ""  # says which experts run on the CPU, if any

    @property
    def cache_bytes(self) -> int:
        return self.footprint.cache_bytes


class Refusal(Struct):
    """Why a model has no profile."""

    message: str
    shortage: str = ""  # if memory is the cause: what is needed and what there is, without the advice
