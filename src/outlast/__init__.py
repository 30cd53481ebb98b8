"""Outlast: an LLM inference and serving engine with vLLM's interface that never loses a request."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast.batch.job import run_batch
    from outlast.batch.progress import BatchSummary
    from outlast.common.errors import EngineDeadError, EngineGenerateError, InvalidInputError, OutputError
    from outlast.common.sampling_params import (
        BeamSearchParams,
        RepetitionDetectionParams,
        RequestOutputKind,
        SamplingParams,
    )
    from outlast.common.structured import StructuredOutputsParams
    from outlast.engine.args import AsyncEngineArgs, EngineArgs
    from outlast.engine.async_engine import AsyncLLMEngine
    from outlast.engine.llm import LLM
    from outlast.engine.stats import EngineStats
    from outlast.engine.sync_engine import LLMEngine
    from outlast.inputs.adapters import LoRARequest
    from outlast.inputs.prompts import PromptType, TextPrompt, TokensPrompt
    from outlast.outputs.types import CompletionOutput, Logprob, RequestOutput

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

# Imported on first use, since every worker imports this package too and its start is a pause in each stream.
_MODULES = (
    "common.errors",
    "common.sampling_params",
    "common.structured",
    "outputs.types",
    "inputs.prompts",
    "inputs.adapters",
    "engine.args",
    "engine.stats",
    "engine.async_engine",
    "engine.sync_engine",
    "engine.llm",
    "batch.job",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            if hasattr(module := importlib.import_module(f"outlast.{module_name}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'outlast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
