"""What the engine counts."""

from dataclasses import dataclass, field

from outlast.common.messages import Load, Update
from outlast.engine.request import Request
from outlast.engine.supervisor import Cause


@dataclass
class EngineStats:
    worker_pid: int | None = None
    running: int = 0
    """Sequences in the worker's batch. A request has one for each choice."""
    waiting: int = 0
    kv_cache_usage: float = 0.0
    """The share of the KV cache that running sequences hold."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    restarts: dict[str, int] = field(default_factory=lambda: {cause.value: 0 for cause in Cause})


class Tally:
    """Keeps the totals, and each request's own times."""

    def __init__(self) -> None:
        self.stats = EngineStats()

    def on_load(self, load: Load) -> None:
        self.stats.running, self.stats.kv_cache_usage = load.running, load.cache_usage
        self.stats.preemptions += load.preemptions

    def on_update(self, request: Request, update: Update, now: float) -> None:
        times = request.metrics
        if times.first_scheduled_time is None:
            times.first_scheduled_time = now
        if not update.token_ids:
            return
        if times.first_token_time is None and request.job:
            times.first_token_time = now
            self.stats.prompt_tokens += len(request.job.prompt_token_ids)
            self.stats.cached_prompt_tokens += request.job.cached_tokens or 0
        times.last_token_time = now
        self.stats.generated_tokens += len(update.token_ids)

    def on_done(self, request: Request, now: float) -> None:
        request.metrics.finished_time = now
