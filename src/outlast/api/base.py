"""What the three public classes have in common."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored
from outlast.engine.core import Engine, ModelConfig
from outlast.engine.stats import EngineStats
from outlast.frontend.sampling_params import SamplingParams


class EngineHandle:
    _engine: Engine

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

    @property
    def tokenizer(self) -> Any:
        return self._engine.tokenizer.public

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return self._engine.settings.tasks

    def get_tokenizer(self, lora_request: object = None) -> Any:
        return self.tokenizer

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Stops the worker and the threads, and frees their memory. Open requests fail with EngineDeadError."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def refuse_prompt_adapter(prompt_adapter_request: object) -> None:
    if prompt_adapter_request:
        checks.unsupported("prompt_adapter_request", "prompt adapters")


def copy_params(params: object, tokenization_kwargs: Mapping[str, Any] | None = None) -> tuple[SamplingParams, bool]:
    """Returns a checked copy with `tokenization_kwargs`' truncation applied, and whether to add special tokens."""
    if not isinstance(params, SamplingParams):
        checks.refuse("sampling_params", "a SamplingParams", params)
    cut, add_special_tokens = tokenization_options(tokenization_kwargs)
    return dataclasses.replace(params, **cut) if cut else params.clone(), add_special_tokens


def tokenization_options(tokenization_kwargs: Mapping[str, Any] | None) -> tuple[dict[str, Any], bool]:
    """Returns the parameters' fields for truncation that it sets, and whether to add special tokens."""
    options = checks.mapping("tokenization_kwargs", tokenization_kwargs)
    add_special_tokens = options.pop("add_special_tokens", None) is not False
    cut = {name: options.pop(name, None) for name in ("truncate_prompt_tokens", "truncation_side")}
    if options.pop("truncation", False):
        cut["truncate_prompt_tokens"] = options.pop("max_length", -1)
    if options:
        raise InvalidInputError(f"tokenization_kwargs cannot set {next(iter(options))}.", "tokenization_kwargs")
    return {name: value for name, value in cut.items() if value is not None}, add_special_tokens


def listed_ids(request_ids: object) -> list[str]:
    """Converts one request id or many, of any type, to a list of strings."""
    if isinstance(request_ids, Iterable) and not isinstance(request_ids, str):
        return list(map(str, request_ids))
    return [str(request_ids)]


def ignore(**arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            warn_ignored(name)
