"""Outlast: an LLM inference and serving engine with vLLM's interface that never loses a request."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from outlast.common.garbage import collector_paused

if TYPE_CHECKING:
    from outlast.api.args import AsyncEngineArgs as AsyncEngineArgs
    from outlast.api.args import EngineArgs as EngineArgs
    from outlast.api.async_engine import AsyncLLMEngine as AsyncLLMEngine
    from outlast.api.llm import LLM as LLM
    from outlast.api.prompts import PromptType as PromptType
    from outlast.api.prompts import TextPrompt as TextPrompt
    from outlast.api.prompts import TokensPrompt as TokensPrompt
    from outlast.api.sync_engine import LLMEngine as LLMEngine
    from outlast.common.errors import EngineDeadError as EngineDeadError
    from outlast.common.errors import EngineGenerateError as EngineGenerateError
    from outlast.common.errors import InvalidInputError as InvalidInputError
    from outlast.common.errors import OutputError as OutputError
    from outlast.engine.stats import EngineStats as EngineStats
    from outlast.frontend.adapters import LoRARequest as LoRARequest
    from outlast.frontend.outputs.types import CompletionOutput as CompletionOutput
    from outlast.frontend.outputs.types import Logprob as Logprob
    from outlast.frontend.outputs.types import RequestOutput as RequestOutput
    from outlast.frontend.pooling.outputs import ClassificationOutput as ClassificationOutput
    from outlast.frontend.pooling.outputs import ClassificationRequestOutput as ClassificationRequestOutput
    from outlast.frontend.pooling.outputs import EmbeddingOutput as EmbeddingOutput
    from outlast.frontend.pooling.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from outlast.frontend.pooling.outputs import PoolingOutput as PoolingOutput
    from outlast.frontend.pooling.outputs import PoolingRequestOutput as PoolingRequestOutput
    from outlast.frontend.pooling.outputs import ScoringOutput as ScoringOutput
    from outlast.frontend.pooling.outputs import ScoringRequestOutput as ScoringRequestOutput
    from outlast.frontend.pooling.params import PoolerConfig as PoolerConfig
    from outlast.frontend.pooling.params import PoolingParams as PoolingParams
    from outlast.frontend.sampling_params import BeamSearchParams as BeamSearchParams
    from outlast.frontend.sampling_params import RepetitionDetectionParams as RepetitionDetectionParams
    from outlast.frontend.sampling_params import RequestOutputKind as RequestOutputKind
    from outlast.frontend.sampling_params import SamplingParams as SamplingParams
    from outlast.frontend.structured import StructuredOutputsParams as StructuredOutputsParams
    from outlast.jobs.job import run_batch as run_batch
    from outlast.jobs.progress import BatchSummary as BatchSummary

if sys.platform == "win32":
    raise ImportError("Outlast does not run on Windows itself. Run it inside WSL2, which `wsl --install` sets up.")

__version__ = "0.2.0"

# Imported lazily: every worker imports this package too, and streams pause while a worker restarts.
_EXPORTS = {
    "api.args": "AsyncEngineArgs EngineArgs",
    "api.async_engine": "AsyncLLMEngine",
    "api.llm": "LLM",
    "api.prompts": "PromptType TextPrompt TokensPrompt",
    "api.sync_engine": "LLMEngine",
    "common.errors": "EngineDeadError EngineGenerateError InvalidInputError OutputError",
    "engine.stats": "EngineStats",
    "frontend.adapters": "LoRARequest",
    "frontend.outputs.types": "CompletionOutput Logprob RequestOutput",
    "frontend.pooling.outputs": """
        ClassificationOutput ClassificationRequestOutput EmbeddingOutput EmbeddingRequestOutput PoolingOutput
        PoolingRequestOutput ScoringOutput ScoringRequestOutput
    """,
    "frontend.pooling.params": "PoolerConfig PoolingParams",
    "frontend.sampling_params": "BeamSearchParams RepetitionDetectionParams RequestOutputKind SamplingParams",
    "frontend.structured": "StructuredOutputsParams",
    "jobs.job": "run_batch",
    "jobs.progress": "BatchSummary",
}
_MODULE_OF = {name: f"outlast.{module}" for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    with collector_paused():
        return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
