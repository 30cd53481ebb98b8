"""What the three public classes have in common."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_once
from outlast.engine.core import Engine, ModelConfig
from outlast.engine.stats import EngineStats
from outlast.inputs.prompts import Prompt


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


def refuse_adapters(lora_request: object, prompt_adapter_request: object = None) -> None:
    if any(lora_request if isinstance(lora_request, list) else [lora_request]):
        checks.unsupported("lora_request", "LoRA adapters")
    if prompt_adapter_request:
        checks.unsupported("prompt_adapter_request", "prompt adapters")


def gather_prompt(prompt: Any, inputs: Any, prompt_token_ids: Any, multi_modal_data: Any = None) -> Any:
    """One prompt, from the arguments that have carried it in each version of vLLM."""
    if prompt_token_ids is None and multi_modal_data is None:
        return inputs if prompt is None else prompt
    return {"prompt": prompt, "prompt_token_ids": prompt_token_ids, "multi_modal_data": multi_modal_data}


def apply_tokenization(prompt: Any, params: Any, options: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Moves vLLM's `tokenization_kwargs` to where they belong."""
    options = dict(options or {})
    prompt = Prompt.of(prompt)
    prompt.add_special_tokens = options.pop("add_special_tokens", prompt.add_special_tokens)
    keep_last = options.pop("truncate_prompt_tokens", None)
    if options.pop("truncation", False):
        keep_last = options.pop("max_length", -1)
    if options:
        raise InvalidInputError(f"tokenization_kwargs cannot set {min(options)}.", "tokenization_kwargs")
    if keep_last is not None:
        params = dataclasses.replace(params, truncate_prompt_tokens=keep_last)
    return prompt, params


def ignore_traces(trace_headers: object) -> None:
    if trace_headers:
        warn_once("trace_headers is ignored: Outlast exports no traces.")
