"""`PoolingParams` for a request, and `PoolerConfig` for an engine, with vLLM's older spellings."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError

TASKS = ("embed", "classify", "score")
_PER_TOKEN = "pooling with a result for each token"


@dataclass(kw_only=True)
class _Shared:
    task: str | None = None
    dimensions: int | None = None
    """Cuts an embedding to its first numbers, before it is normalized."""
    use_activation: bool | None = None
    """Whether an embedding is normalized, or a classifier's logits become probabilities. Default: the model's way."""
    normalize: bool | None = None  # this and the next two are older names of use_activation
    activation: bool | None = None
    softmax: bool | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            checks.unsupported(f"task={self.task}", f"pooling task other than {', '.join(TASKS)}")
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        for name in ("use_activation", "normalize", "activation", "softmax"):
            checks.one_of(name, getattr(self, name), (None, True, False))
        for name in ("step_tag_id", "returned_token_ids"):
            if getattr(self, name) is not None:
                checks.unsupported(name, _PER_TOKEN)

    def activates(self, *, embeds: bool) -> bool | None:
        given = (
            (self.use_activation, self.normalize) if embeds else (self.use_activation, self.activation, self.softmax)
        )
        return next((bool(each) for each in given if each is not None), None)


@dataclass(kw_only=True)
class PoolingParams(_Shared):
    truncate_prompt_tokens: int | None = None
    """Cuts a longer text to this many tokens, special ones included. -1 is as many as the model takes."""
    truncation_side: str | None = None
    """The end that is cut: right, which is the default, or left."""
    prompt_name: str | None = None
    """Which of the model's prompts in config_sentence_transformers.json goes before each text."""
    skip_reading_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truncate_prompt_tokens not in (None, -1):
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        checks.one_of("truncation_side", self.truncation_side, (None, "left", "right"))
        if self.prompt_name is not None:
            checks.text("prompt_name", self.prompt_name)

    def clone(self) -> Self:
        return copy.copy(self)


@dataclass(kw_only=True)
class PoolerConfig(_Shared):
    """Overrides what a model's files say of its pooling, and gives every request's defaults."""

    pooling_type: str | None = None
    """CLS, MEAN or LAST."""
    seq_pooling_type: str | None = None  # its newer name
    tok_pooling_type: str | None = None
    enable_chunked_processing: bool | None = None
    max_embed_len: int | None = None
    logit_bias: Any = None
    logit_mean: Any = None
    logit_sigma: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tok_pooling_type or self.pooling_type in ("ALL", "STEP"):
            checks.unsupported(f"pooling_type={self.tok_pooling_type or self.pooling_type}", _PER_TOKEN)
        for name in ("pooling_type", "seq_pooling_type"):
            checks.one_of(name, getattr(self, name), (None, "CLS", "MEAN", "LAST"))
        if self.pooling_type and self.seq_pooling_type not in (None, self.pooling_type):
            raise InvalidInputError("pooling_type contradicts seq_pooling_type.", "pooling_type")
        for name in ("enable_chunked_processing", "max_embed_len"):
            if getattr(self, name):
                checks.unsupported(name, "way to embed a text that is longer than the context. Split or truncate it")
        for name in ("logit_bias", "logit_mean", "logit_sigma"):
            if getattr(self, name) is not None:
                checks.unsupported(name, "calibration of a classifier's logits")
