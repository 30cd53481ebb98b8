"""`outlast doctor`: what Outlast will use on this machine, and how a model will do there."""

import dataclasses
import os
import select
import sys
import time

import msgspec
import psutil

from outlast import _native
from outlast.api.args import EngineArgs
from outlast.api.resolving import placement, settings
from outlast.api.resolving.profiles import profiles_of
from outlast.api.resolving.state import without_state
from outlast.common import gpu_verdict, machine
from outlast.common.errors import InvalidInputError
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.messages import Refusal
from outlast.common.logs import gib
from outlast.engine.executors.local_worker import LocalWorker
from outlast.engine.stats import StatsCollector
from outlast.frontend.settings import Settings


def doctor(args: EngineArgs) -> None:
    """Prints the report, and exits with 1 if the model cannot run."""
    sets = [name for name, runs in _native.instruction_sets().items() if runs]
    _report("Kernels", f"{args.instruction_set or sets[0]}; this processor can run {', '.join(sets)}")
    _report("Cores", f"{settings.thread_count(args)} threads; the machine has {os.cpu_count()} logical CPUs")
    available, total = machine.available_memory_bytes(), psutil.virtual_memory().total
    _report("Memory", f"{gib(available)} available; the machine has {gib(total)}")
    gpu = placement.find_gpu()
    _report("GPU", f"none, since {gpu}" if isinstance(gpu, str) else f"{gpu.name}, with {gib(gpu.memory_bytes)}")
    if not args.model:
        for path, verdict in gpu_verdict.stored().items():
            print()
            _report_verdict(verdict)
            _report("", f"Delete {path} to check again.")
        print("\n`outlast doctor MODEL` also says whether a model fits, and about how fast it runs.")
        return
    print()
    _report("Model", str(args.model))
    resolved = settings.resolve(dataclasses.replace(without_state(args), load_format="dummy"))
    if (config := resolved.worker).backend == "cuda" and (verdict := _self_check(resolved)).machine:
        _report_verdict(verdict)
        config = msgspec.structs.replace(config, verdict=verdict)
    if isinstance(profiles := profiles_of(config, is_timed=True), Refusal):
        _report("Fits", f"no. {profiles.message}")
        sys.exit(1)
    found, *drafts = profiles
    _report("Runs on", found.description)
    _report("Weights", f"{gib(found.weight_bytes)} for {found.parameters / 1e6:,.0f} million parameters")
    _report("KV cache", f"{gib(found.cache_bytes)} for {found.cache_tokens:,} tokens" if found.cache_bytes else "none")
    if config.ranks > 1:
        _report("Ranks", f"{config.ranks}, each with its own KV cache of that size and at most those weights")
    if found.offloaded:
        _report("Host", found.offloaded)
    for draft in drafts:
        _report("Draft", f"{gib(draft.weight_bytes)} of weights, and {gib(draft.cache_bytes)} of KV cache")
    _report("Fits", f"yes, with requests of up to {found.longest_request:,} tokens")
    if config.model.fallback:
        _report("Speed", "not estimated on transformers' model code, where a last check also waits for the weights")
        return
    if config.ranks > 1 or found.offloaded:
        _report("Speed", "not estimated for a model that is spread over several devices")
        return
    decode, prefill = _rounded(found.decode_rate), _rounded(found.prefill_rate)
    if config.model.pooler:
        _report("Speed", f"about {prefill} tokens/s")
        return
    _report(
        "Speed", f"about {decode} tokens/s for one stream, {prefill} for prompts" + ", without drafts" * bool(drafts)
    )


def _report(subject: str, finding: str) -> None:
    print(f"{subject:10}{finding}", flush=True)


def _report_verdict(verdict: Verdict) -> None:
    """In a form that can be pasted into a bug report."""
    _report("Checked", verdict.model)
    _report("", f"on {verdict.machine}")
    for part in gpu_verdict.PARTS:
        if part in verdict.failed:
            _report("", f"  {part:18}replaced, since {verdict.failed[part]}")
        elif part in verdict.passed:
            _report("", f"  {part:18}passed, with a relative error of {verdict.passed[part]:.1g}")


def _self_check(resolved: Settings) -> Verdict:
    """Starts a worker as an engine would, so that a kernel may crash it. A refused model has an empty verdict."""
    worker = LocalWorker(resolved, StatsCollector(logs=False), lambda call: call())
    try:
        while not (worker.has_served or worker.error):
            deadline = worker.watch(poller := select.poll()) or 0
            poller.poll(1000 * max(deadline - time.monotonic(), 0))
            worker.receive()
    finally:
        worker.close()
    if worker.error and not isinstance(worker.error, InvalidInputError):
        raise worker.error
    return worker.supervisor.config.verdict


def _rounded(estimate: float) -> str:
    return f"{float(f'{estimate:.2g}'):,g}"
