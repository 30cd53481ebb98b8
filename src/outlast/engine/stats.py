"""The engine's statistics, and their periodic log line."""

import copy
import itertools
from dataclasses import dataclass, field
from typing import Protocol

from outlast.common.ipc.messages import Load, Update
from outlast.common.logs import logger
from outlast.engine.executors.supervisor import Cause
from outlast.engine.request import Request

_LOG_INTERVAL_S = 10.0


@dataclass
class EngineStats:
    """A snapshot of the engine's statistics. Totals count from the engine's start."""

    worker_pid: int | None = None
    running: int = 0
    """Sequences in the worker's batch. A request has one for each choice."""
    waiting: int = 0
    kv_cache_usage: float = 0.0
    """The share of the KV cache that running sequences hold."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    """Counted as each step ends, and again if a preemption or a restart repeats them."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    """Draft tokens that speculative decoding proposed."""
    accepted_tokens: int = 0
    """Draft tokens that were accepted."""
    step_seconds: dict[str, float] = field(default_factory=dict)
    """The time of all steps: in the native `products`, `attention`, `sampling` and `other_kernels`, and the `rest`."""
    preemptions: int = 0
    restarts: dict[str, int] = field(default_factory=lambda: {cause.value: 0 for cause in Cause})
    drafts: int = 0
    """The times that a sequence had draft tokens in a step."""
    deferred: int = 0
    """The waiting sequences that need their adapter, grammar or vision encoder first."""
    accepted_by_position: tuple[int, ...] = ()
    """How many first draft tokens were accepted, how many second ones, and so on."""


class Observer(Protocol):
    """Metrics hooks. All but `on_lora_request` run on the supervisor's thread, so they must be quick."""

    def on_lora_request(self, request: Request) -> None: ...

    def observe(self, **values: float) -> None:
        """Takes measurements under the names of vLLM's histograms."""

    def on_done(self, request: Request) -> None: ...


class StatsCollector:
    """Accumulates `EngineStats`, and fills in each request's `RequestMetrics`."""

    def __init__(self, *, logs: bool) -> None:
        self.stats = EngineStats()
        self.observer: Observer | None = None
        self.log_at: float | None = None  # None while idle
        self._logs = logs
        self._logged = EngineStats()
        self._step_start: int | None = None  # `_tokens_done` before a step whose updates are still coming

    def on_load(self, load: Load, duration_s: float) -> None:
        self._end_step()
        self._step_start = self._tokens_done()
        before, parts = self.stats.step_seconds, load.kernel_seconds
        parts["rest"] = max(duration_s - sum(parts.values()), 0)
        self.stats.step_seconds = before | {part: before.get(part, 0) + seconds for part, seconds in parts.items()}
        self.stats.deferred = load.deferred
        for drafted, accepted in load.drafts:
            self._count_draft(drafted, accepted)
        self.stats.running, self.stats.kv_cache_usage = load.running, load.cache_usage
        self.stats.preemptions += load.preemptions
        self.stats.computed_prompt_tokens += load.prompt_tokens

    def _count_draft(self, drafted: int, accepted: int) -> None:
        stats = self.stats
        stats.drafts += 1
        stats.drafted_tokens += drafted
        stats.accepted_tokens += accepted
        counts = itertools.zip_longest(stats.accepted_by_position, [1] * accepted, fillvalue=0)
        stats.accepted_by_position = tuple(map(sum, counts))

    def on_update(self, request: Request, update: Update, step_start: float, now: float) -> None:
        times = request.metrics
        request.preemptions += update.preemptions
        if times.first_scheduled_time is None:
            times.first_scheduled_time = max(step_start, times.arrival_time)
        if not (update.token_ids or update.pooled) or not request.search:
            return
        if times.last_token_time is None:
            times.first_token_time = now
            self.stats.prompt_tokens += len(request.search.prompt_token_ids)
            self.stats.cached_prompt_tokens += request.search.cached_tokens or 0
            if self.observer and update.token_ids:
                self.observer.observe(time_to_first_token_seconds=now - times.arrival_time)
        elif self.observer and (gap_s := now - times.last_token_time) > 0:  # another choice may have counted this step
            self.observer.observe(inter_token_latency_seconds=gap_s, time_per_output_token_seconds=gap_s)
        times.last_token_time = now
        self.stats.generated_tokens += len(update.token_ids)

    def on_done(self, request: Request, now: float) -> None:
        request.metrics.finished_time = now
        if self.observer:
            self.observer.on_done(request)

    def log_if_due(self, now: float) -> None:
        self._end_step()
        stats, before = self.stats, self._logged
        if self.log_at is not None and now >= self.log_at:
            elapsed_s = now - self.log_at + _LOG_INTERVAL_S
            drafted = stats.drafted_tokens - before.drafted_tokens
            accepted = stats.accepted_tokens - before.accepted_tokens
            logger.info(
                "Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, Running: %d reqs, "
                "Waiting: %d reqs, KV cache usage: %.1f%%, Prefix cache hit rate: %.1f%%%s",
                (stats.computed_prompt_tokens - before.computed_prompt_tokens) / elapsed_s,
                (stats.generated_tokens - before.generated_tokens) / elapsed_s,
                stats.running,
                stats.waiting,
                100 * stats.kv_cache_usage,
                100 * stats.cached_prompt_tokens / max(stats.prompt_tokens, 1),
                f", Draft acceptance rate: {accepted / drafted:.1%}" if drafted else "",
            )
            self.log_at, self._logged = None, copy.copy(stats)
        if self._logs and self.log_at is None and (stats.running or stats.waiting):
            self.log_at = now + _LOG_INTERVAL_S

    def _tokens_done(self) -> int:
        return self.stats.computed_prompt_tokens + self.stats.generated_tokens

    def _end_step(self) -> None:
        if self.observer and self._step_start is not None and (tokens := self._tokens_done() - self._step_start):
            self.observer.observe(iteration_tokens_total=tokens)
        self._step_start = None
