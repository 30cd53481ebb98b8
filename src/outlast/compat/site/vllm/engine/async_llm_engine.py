from outlast import AsyncEngineArgs, AsyncLLMEngine
from outlast import EngineDeadError as AsyncEngineDeadError

__all__ = ["AsyncEngineArgs", "AsyncEngineDeadError", "AsyncLLMEngine"]


def _log_task_completion(*args: object, **kwargs: object) -> None:
    """ms-swift reads and replaces this. Outlast has no loop task, so nothing calls it."""
