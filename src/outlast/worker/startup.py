"""Builds a worker's parts: the scheduler, the runner and the speculator."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast.common import machine
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import Ready
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.logs import gib, warn_once
from outlast.worker.disk.caches import DiskCaches
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.loading.loader import Loaded, load_model
from outlast.worker.scheduling.encoder_scheduler import EncoderScheduler
from outlast.worker.scheduling.scheduler import Scheduler
from outlast.worker.speculation.draft import Guesser
from outlast.worker.speculation.draft_model import DraftModel
from outlast.worker.speculation.predictor import PredictionLayer
from outlast.worker.speculation.speculator import Speculator

_SPECULATIVE_ROWS = 16  # past this, a step is bound by arithmetic on most CPUs


class Parts(NamedTuple):
    scheduler: Scheduler | EncoderScheduler
    runner: ModelRunner[Any]
    speculator: Speculator | None
    ready: Ready


def build(
    config: WorkerConfig,
    progress: ProgressPage,
    weights_fd: int,
    cache_fd: int,
    on_loaded: Callable[[float], None],
    draft_fds: tuple[int, ...] = (),
    disk: DiskCaches | None = None,
) -> Parts:
    """Loads the models and allocates the caches. `on_loaded` receives the fraction of the checkpoint read so far."""
    if config.cpus:
        machine.bind_to_cpus(config.cpus)
    rank = None
    if config.ranks > 1:
        from outlast.worker.group.ranks import join_group

        rank = join_group(config, progress)
    draft = _load_draft(config, progress, draft_fds, disk)
    taken_bytes = draft.sizes.weight_bytes + draft.sizes.cache_bytes if draft else 0
    loaded = load_model(config, progress, (weights_fd, cache_fd), on_loaded, taken_bytes, disk, rank=rank)
    model, runner, cache, sizes, identity, verdict, _, offload = loaded
    if draft:  # later workers check neither model
        verdict = replace(verdict, failed=draft.verdict.failed | verdict.failed)
    place = f"{runner.backend.description}; " + f"{offload.describe(model, config)}; " * bool(offload.layers)
    place += f"{config.ranks} ranks, of which the first has " * (config.ranks > 1)
    if model.is_encoder:
        turns = EncoderScheduler(max_sequences=config.max_sequences, max_step_tokens=config.max_step_tokens)
        description = f"{place}weights: {_weights(loaded)}; no KV cache"
        return Parts(turns, runner, None, Ready(0, description, (), identity, verdict, offload.layers))
    scheduler = Scheduler(
        cache,
        max_sequences=config.max_sequences,
        max_step_tokens=config.max_step_tokens,
        max_adapters=config.max_adapters,
        whole_tiles=model.is_bidirectional,
        identity=identity,
        short_context=model.short_context,
    )
    description = (
        f"{place}weights: {_weights(loaded)}; KV cache: {sizes.cache_tokens:,} tokens in {gib(sizes.cache_bytes)}"
    )
    if cache.states:
        description += f", with states for {cache.states.max_sequences} requests at a time"
    guesser: Guesser | None = None
    speculator = None
    if draft and config.draft:
        description += f"; draft model: {_weights(draft)}"
        vocab_sizes = draft.model.vocab_size, model.vocab_size
        guesser = DraftModel(draft.runner.model_pass.compute, draft.cache, config.draft, draft.identity, vocab_sizes)
    elif model.predictor:
        description += "; with multi-token prediction"
        guesser = PredictionLayer(runner, model, cache, config, _SPECULATIVE_ROWS)
    if config.max_draft_tokens:
        rows = min(_SPECULATIVE_ROWS, config.max_step_tokens)
        speculator = Speculator(runner.matcher_of, guesser, max_rows=rows, max_tokens=config.max_draft_tokens)
    ready = Ready(sizes.blocks, description, sizes.geometry.windows, identity, verdict, offload.layers)
    return Parts(scheduler, runner, speculator, ready)


def _weights(loaded: Loaded) -> str:
    return gib(loaded.sizes.weight_bytes) + " from state_dir" * loaded.is_from_disk


def _load_draft(
    config: WorkerConfig, progress: ProgressPage, fds: tuple[int, ...], disk: DiskCaches | None
) -> Loaded | None:
    if not config.draft:
        return None
    # A draft cannot change an answer, so only the first worker cares whether its files have changed, or load at all.
    source = replace(config.draft.model, versions={}) if config.identity else config.draft.model
    draft = replace(config.draft, model=source, weight_files=config.weight_files, state_share=config.state_share)
    draft = replace(draft, verdict=replace(config.verdict, step_bytes=0))
    try:
        return load_model(draft, progress, fds, lambda share: progress.advance(), disk=disk, is_draft=True)
    except InvalidInputError as error:
        if not config.identity:
            raise InvalidInputError(f"The draft model cannot be used. {error}", "draft_model") from None
        warn_once(f"Going on without the draft model. {error}")
        return None
