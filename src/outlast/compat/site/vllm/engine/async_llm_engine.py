from outlast import AsyncEngineArgs, AsyncLLMEngine
from outlast import EngineDeadError as AsyncEngineDeadError


def _log_task_completion(*args: object, **kwargs: object) -> None:
    """ms-swift reads and replaces this. Outlast has no loop task, so nothing calls it."""
