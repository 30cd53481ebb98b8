"""Reads vLLM's arguments for pooling: those of an engine, and those of a call."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from outlast.api.args import EngineArgs
from outlast.api.base import tokenization_options
from outlast.api.prompts import prompt_of
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.engine.core import Engine
from outlast.frontend.pooling.params import PoolerConfig, PoolingParams
from outlast.frontend.pooling.settings import Wanted
from outlast.frontend.request import PreparedRequest

_TASKS: dict[str, Literal["embed", "classify"] | None] = {
    "embed": "embed",
    "embedding": "embed",
    "classify": "classify",
    "score": None,
}


def read_options(args: EngineArgs) -> Wanted:
    given = args.override_pooler_config if args.pooler_config is None else args.pooler_config
    config = checks.record("pooler_config", given, PoolerConfig)
    runner = checks.one_of("runner", args.runner or "auto", ("auto", "none", "generate", "pooling"))
    named = {"convert": args.convert, "task": args.task, "pooler_config.task": config.task}
    for name, value in named.items():
        if value not in (None, "auto", "none", "generate", *_TASKS):
            checks.unsupported(f"{name}={value}", "task other than generate, embed, classify and score")
    tasks = {_TASKS[value] for value in named.values() if value in _TASKS}
    pools, generates = runner == "pooling" or bool(tasks), "generate" in (runner, *named.values())
    if (pools and generates) or len(tasks - {None}) > 1:
        raise InvalidInputError("runner, convert and task contradict each other.", "runner")
    return Wanted(pools if pools or generates else None, next(filter(None, tasks), None), config)


def copy_pooling_params(params: object, tokenization_kwargs: Mapping[str, Any] | None) -> tuple[PoolingParams, bool]:
    """Returns a checked copy with `tokenization_kwargs`' truncation applied, and whether to add special tokens."""
    if params is None:
        params = PoolingParams()
    if not isinstance(params, PoolingParams):
        checks.refuse("pooling_params", "a PoolingParams", params)
    cut, add_special_tokens = tokenization_options(tokenization_kwargs)
    return dataclasses.replace(params, **cut), add_special_tokens


def own_task(engine: Engine, params: PoolingParams) -> str:
    """The task of a request that names none."""
    pooling = engine.settings.pooling
    return params.task or (pooling.task if pooling else "embed")


def prepare_one(
    engine: Engine, prompt: Any, params: object, tokenization_kwargs: Mapping[str, Any] | None, **fields: Any
) -> PreparedRequest:
    own, add_special = copy_pooling_params(params, tokenization_kwargs)
    ready = prompt_of(prompt, add_special_tokens=add_special, **fields)
    return engine.processor.prepare_pooling(own_task(engine, own), [ready], own, "prompt")[0]
