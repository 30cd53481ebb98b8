"""GET /metrics, under vLLM's names, old and new, so that its dashboards work."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.engine import request as engine_request
from outlast.engine.executors.supervisor import Cause
from outlast.engine.search import Pooled
from outlast.frontend.outputs.types import RequestMetrics
from outlast.server.models.model import Model
from outlast.server.models.residency import State
from outlast.server.state import ServerState

router = APIRouter()

_SECONDS = [scale * 10.0**power for power in range(-3, 4) for scale in (1, 2.5, 5, 7.5)]
_TOKENS = [scale * 10.0**power for power in range(6) for scale in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens of a request.",
    "time_per_output_token_seconds": "Between two tokens of a request.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a completion.",
    "request_max_num_generation_tokens": "Tokens in a request's longest completion.",
    "request_prefill_kv_computed_tokens": "Tokens of a prompt that were not cached.",
    "request_num_preemptions": "The times that a request's sequences were preempted.",
    "request_params_n": "The choices that a request asks for.",
    "request_params_max_tokens": "The tokens that a request may generate.",
    "iteration_tokens_total": "Prompt and generated tokens in a step.",
}
_LABELS = ["model_name", "engine"]


class Metrics(Collector):
    """The metrics of all the models. An engine outlasts its model's unloading, and so do its counts."""

    def __init__(self, server: ServerState) -> None:
        self.registry = registry = CollectorRegistry()
        histograms = {
            name: Histogram(
                f"vllm:{name}", meaning, _LABELS, registry=registry, buckets=_SECONDS if "seconds" in name else _TOKENS
            )
            for name, meaning in _HISTOGRAMS.items()
        }
        finished = Counter(
            "vllm:request_success", "Finished choices.", [*_LABELS, "finished_reason"], registry=registry
        )
        self._rejections = Counter(
            "vllm:admission_rejections", "Rejected requests.", [*_LABELS, "reason"], registry=registry
        )
        self._models = [_ModelMetrics(server, model, histograms, finished) for model in server.models]
        self._rejected_name = "" if server.loader else server.models[0].name  # a rejected body has not been read
        registry.register(self)

    def on_rejection(self, limit: str) -> None:
        self._rejections.labels(self._rejected_name, "0", limit).inc()

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for model in self._models for family in model.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return families.values()


class _ModelMetrics:
    """Fills the histograms from an engine's events, and reads gauges and counters from its stats at each scrape."""

    def __init__(
        self, server: ServerState, model: Model, histograms: Mapping[str, Histogram], finished: Counter
    ) -> None:
        self._engine, self._loader, self._name = model.engine, server.loader, model.name
        self._adapter_names: dict[engine_request.Request, str] = {}  # of the open LoRA requests
        self._labels = labels = {"model_name": model.name, "engine": "0"}
        self._histograms = {name: histogram.labels(**labels) for name, histogram in histograms.items()}
        self._finished = {
            reason: finished.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "repetition", "abort", "error")
        }
        model.engine.set_observer(self)

    def on_lora_request(self, request: engine_request.Request) -> None:
        if adapter := request.input.lora_request:
            self._adapter_names[request] = adapter.lora_name

    def on_done(self, request: engine_request.Request) -> None:
        self._adapter_names.pop(request, None)
        search, times = request.search, request.metrics
        if request.error or not search:
            self._finished["error" if request.error else "abort"].inc()
            return
        if isinstance(search, Pooled):
            self._on_pooled(search, times)
            return
        marks = [choice.mark for choice in search.choices]
        for mark in marks:
            self._finished[mark.finish_reason or "abort"].inc()
            self.observe(request_generation_tokens=mark.tokens)
        if times.first_scheduled_time and times.first_token_time and times.last_token_time and times.finished_time:
            decode_s = times.last_token_time - times.first_token_time
            self.observe(
                request_prompt_tokens=len(search.prompt_token_ids),
                request_prefill_kv_computed_tokens=len(search.prompt_token_ids) - (search.cached_tokens or 0),
                request_max_num_generation_tokens=max((mark.tokens for mark in marks), default=0),
                request_num_preemptions=request.preemptions,
                request_params_n=search.request.output.n,
                request_params_max_tokens=search.request.sequence.max_length - len(search.prompt_token_ids),
                e2e_request_latency_seconds=times.finished_time - times.arrival_time,
                request_queue_time_seconds=times.first_scheduled_time - times.arrival_time,
                request_inference_time_seconds=times.last_token_time - times.first_scheduled_time,
                request_prefill_time_seconds=times.first_token_time - times.first_scheduled_time,
                request_decode_time_seconds=decode_s,
                request_time_per_output_token_seconds=decode_s / max([1, *(mark.tokens - 1 for mark in marks)]),
            )

    def _on_pooled(self, search: Pooled, times: RequestMetrics) -> None:
        self._finished["stop" if search.vector else "abort"].inc()
        if search.vector and times.first_scheduled_time and times.finished_time:
            self.observe(
                request_prompt_tokens=len(search.prompt_token_ids),
                e2e_request_latency_seconds=times.finished_time - times.arrival_time,
                request_queue_time_seconds=times.first_scheduled_time - times.arrival_time,
                request_inference_time_seconds=times.finished_time - times.first_scheduled_time,
            )

    def collect(self) -> Iterator[Metric]:
        stats, worker = self._engine.stats(), self._engine.settings.worker
        cached = stats.cached_prompt_tokens
        gauges = {
            "vllm:num_requests_running": stats.running,
            "vllm:num_requests_waiting": stats.waiting,
            "vllm:num_requests_swapped": 0,  # a preempted request is recomputed, never swapped
            "vllm:kv_cache_usage_perc": stats.kv_cache_usage,
            "vllm:gpu_cache_usage_perc": stats.kv_cache_usage,
            "vllm:cpu_cache_usage_perc": 0,  # vLLM's name for its swap space
            "vllm:gpu_prefix_cache_hit_rate": cached / max(stats.prompt_tokens, 1),
        }
        counters = {
            "vllm:prompt_tokens": stats.prompt_tokens,
            "vllm:generation_tokens": stats.generated_tokens,
            "vllm:num_preemptions": stats.preemptions,
            "vllm:prefix_cache_queries": stats.prompt_tokens,
            "vllm:prefix_cache_hits": cached,
            "vllm:prompt_tokens_cached": cached,
            "vllm:external_prefix_cache_queries": 0,  # the cache has no tier outside the worker
            "vllm:external_prefix_cache_hits": 0,
            "vllm:spec_decode_num_drafts": stats.drafts,
            "vllm:spec_decode_num_draft_tokens": stats.drafted_tokens,
            "vllm:spec_decode_num_accepted_tokens": stats.accepted_tokens,
            "outlast:worker_stalls": stats.restarts[Cause.STALLED.value] + stats.restarts[Cause.STOPPED.value],
        }
        cache_tokens, is_loaded = self._engine.executor.cache_tokens, True
        if self._loader:
            slot, held_up = self._loader.slots[self._name], self._loader.waiting_for(self._name)
            is_loaded = slot.state is State.LOADED
            gauges |= {
                "outlast:model_loaded": is_loaded,
                "outlast:model_memory_bytes": slot.size_bytes * (slot.state is not State.UNLOADED),
                "outlast:requests_waiting_for_model": held_up,
            }
            counters["outlast:model_loads"] = slot.loads
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, value in values.items():
                yield self._family(kind, name, [], {(): value})
        sources = {"local_compute": stats.prompt_tokens - cached, "local_cache_hit": cached, "external_kv_transfer": 0}
        deferred = min(stats.deferred, stats.waiting)
        reasons = {"capacity": stats.waiting - deferred, "deferred": deferred}
        sleep_states = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}
        positions = {str(at): count for at, count in enumerate(stats.accepted_by_position or (0,))}
        for kind, name, label, totals in (
            (CounterMetricFamily, "vllm:prompt_tokens_by_source", "source", sources),
            (CounterMetricFamily, "vllm:prompt_tokens_cached_by_source", "source", {"device": cached}),
            (CounterMetricFamily, "vllm:spec_decode_num_accepted_tokens_per_pos", "position", positions),
            (CounterMetricFamily, "outlast:worker_restarts", "cause", stats.restarts),
            (CounterMetricFamily, "outlast:step_seconds", "part", stats.step_seconds),
            (GaugeMetricFamily, "vllm:num_requests_waiting_by_reason", "reason", reasons),
            (GaugeMetricFamily, "vllm:engine_sleep_state", "sleep_state", sleep_states),
        ):
            yield self._family(kind, name, [label], {(key,): total for key, total in totals.items()})
        cache = {
            "block_size": BLOCK_TOKENS,
            "num_gpu_blocks": cache_tokens // BLOCK_TOKENS,
            "kv_cache_size_tokens": cache_tokens,
            "gpu_memory_utilization": worker.gpu_share,
        }
        samples = {tuple(map(str, cache.values())): 1} if is_loaded else {}
        yield self._family(GaugeMetricFamily, "vllm:cache_config_info", [*cache], samples)
        if worker.max_adapters:
            yield self._adapters_in_use(worker.max_adapters)

    def _adapters_in_use(self, max_loras: int) -> Metric:
        """A gauge whose labels tell routers which adapters are in use here. Its value is the current time."""
        running, waiting = set[str](), set[str]()
        for request, name in self._adapter_names.copy().items():  # the supervisor's thread changes it
            (running if request.metrics.first_scheduled_time else waiting).add(name)
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        values = str(max_loras), ",".join(sorted(running)), ",".join(sorted(waiting))
        return self._family(GaugeMetricFamily, "vllm:lora_requests_info", labels, {values: time.time()})

    def _family(self, kind: Any, name: str, labels: list[str], samples: Mapping[tuple[str, ...], float]) -> Metric:
        """Builds one metric. `samples` is keyed by the values of `labels`, which follow the model's labels."""
        family = kind(name, name.partition(":")[2].replace("_", " "), labels=[*self._labels, *labels])
        for values, sample in samples.items():
            family.add_metric([*self._labels.values(), *values], sample)
        return cast(Metric, family)

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return Response(generate_latest(http.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
