"""Outlast: an LLM inference and serving engine with vLLM's interface that never loses a request."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast.api.args import AsyncEngineArgs, EngineArgs
    from outlast.api.async_engine import AsyncLLMEngine
    from outlast.api.llm import LLM
    from outlast.api.prompts import PromptType, TextPrompt, TokensPrompt
    from outlast.api.sync_engine import LLMEngine
    from outlast.common.errors import EngineDeadError, EngineGenerateError, InvalidInputError, OutputError
    from outlast.engine.stats import EngineStats
    from outlast.frontend.adapters import LoRARequest
    from outlast.frontend.outputs.types import CompletionOutput, Logprob, RequestOutput
    from outlast.frontend.sampling_params import (
        BeamSearchParams,
        RepetitionDetectionParams,
        RequestOutputKind,
        SamplingParams,
    )
    from outlast.frontend.structured import StructuredOutputsParams
    from outlast.jobs.job import run_batch
    from outlast.jobs.progress import BatchSummary

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "BatchSummary",
    "BeamSearchParams",
    "CompletionOutput",
    "EngineArgs",
    "EngineDeadError",
    "EngineGenerateError",
    "EngineStats",
    "InvalidInputError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "OutputError",
    "PromptType",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "run_batch",
]

# Imported lazily: every worker imports this package too, and streams pause while a worker restarts.
_MODULES = (
    "common.errors",
    "frontend.sampling_params",
    "frontend.structured",
    "frontend.outputs.types",
    "frontend.adapters",
    "api.prompts",
    "api.args",
    "engine.stats",
    "api.async_engine",
    "api.sync_engine",
    "api.llm",
    "jobs.job",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            if hasattr(module := importlib.import_module(f"outlast.{module_name}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'outlast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
