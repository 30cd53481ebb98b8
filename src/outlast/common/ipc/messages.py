"""What the engine and the worker say to each other. Both ends are always the same version."""

from typing import Literal, TypeAlias

from msgspec import Struct

from outlast.common.fair_queue import Share
from outlast.common.ipc.sequence_params import Score, SequenceParams

BLOCK_TOKENS = 16
"""Tokens in one block of the KV cache, and so the grain of prefix caching."""


class Add(Struct, tag=True):
    """Run this sequence on from these tokens. Admission and replay are the same message."""

    sequence_id: int
    token_ids: list[int]
    params: SequenceParams
    scored: int = 0  # prompt positions whose logprobs the engine already has
    alone_until: int = 0  # a suspect shares no step until it has computed this many tokens
    share: Share = Share()


class Abort(Struct, tag=True):
    sequence_id: int


Commands: TypeAlias = list[Add | Abort]


class Vocabulary(Struct):
    """The tokenizer that grammars are matched against. A worker gets it before its first grammar."""

    tokenizer_json: str
    size: int  # the larger of the model's and the tokenizer's
    eos_token_ids: list[int]
    added_text_ids: list[int]  # added tokens that are ordinary text, such as Gemma's HTML tags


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
    preemptions: int = 0  # since its last update


class Load(Struct, array_like=True):
    """The worker's state after a step, and its counts since the step before."""

    running: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    prompt_tokens: int = 0  # computed, so without cache hits
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    drafts: int = 0  # one for each sequence that had draft tokens
    deferred: int = 0  # sequences that wait for their adapter, grammar or vision encoder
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
    identity: bytes = b""  # of the model


class Loading(Struct, tag=True, array_like=True):
    percent: int  # of the weights


class Failed(Struct, tag=True, array_like=True):
    """A worker's last words."""

    message: str
    kind: Literal["input", "memory", "other"]


Report: TypeAlias = Step | Loading | Ready | Failed


class ModelProfile(Struct):
    """What a worker would make of a model. The rates are tokens a second, estimated."""

    description: str
    parameters: int
    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    longest_request: int
    decode_rate: float
    prefill_rate: float
