"""What the three public classes have in common."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored
from outlast.engine.core import Engine, ModelConfig
from outlast.engine.stats import EngineStats
from outlast.inputs.rules import Terms


class EngineHandle:
    _engine: Engine

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

    @property
    def tokenizer(self) -> Any:
        return self._engine.tokenizer.public

    def get_tokenizer(self, lora_request: object = None) -> Any:
        return self.tokenizer

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Returns the worker, the threads and the memory. Open requests fail with EngineDeadError."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def refuse_prompt_adapter(prompt_adapter_request: object) -> None:
    if prompt_adapter_request:
        checks.unsupported("prompt_adapter_request", "prompt adapters")


def gather_prompt(prompt: Any, inputs: Any, prompt_token_ids: Any, multi_modal_data: Any = None) -> Any:
    """One prompt, from the arguments that have carried it in each version of vLLM."""
    if prompt_token_ids is None and multi_modal_data is None:
        return inputs if prompt is None else prompt
    return {"prompt": prompt, "prompt_token_ids": prompt_token_ids, "multi_modal_data": multi_modal_data}


def gather_terms(params: object, tokenization_kwargs: Mapping[str, Any] | None) -> tuple[Terms, bool]:
    """With the truncation that vLLM's `tokenization_kwargs` asks for, and whether to add special tokens."""
    terms, options = Terms.of(params), checks.mapping("tokenization_kwargs", tokenization_kwargs)
    add_special_tokens = options.pop("add_special_tokens", None) is not False
    cut = {name: options.pop(name, None) for name in ("truncate_prompt_tokens", "truncation_side")}
    if options.pop("truncation", False):
        cut["truncate_prompt_tokens"] = options.pop("max_length", -1)
    if options:
        raise InvalidInputError(f"tokenization_kwargs cannot set {next(iter(options))}.", "tokenization_kwargs")
    if cut := {name: value for name, value in cut.items() if value is not None}:
        terms = Terms(dataclasses.replace(terms.params, **cut))
    return terms, add_special_tokens


def ignore(**arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            warn_ignored(name)
