"""Outlast under vLLM's module paths. Nothing in this package has behaviour of its own."""

from outlast import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    CompletionOutput,
    EngineArgs,
    LLMEngine,
    PromptType,
    RequestOutput,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from outlast.compat.stand_ins import PoolingParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "PoolingParams",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]
__version__ = "0.11.0"
