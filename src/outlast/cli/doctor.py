"""`outlast doctor`: what Outlast will use on this machine, and how a model will do there."""

import dataclasses
import os
import subprocess
import sys

import msgspec
import psutil

from outlast import _native
from outlast.api import placement, settings
from outlast.api.args import EngineArgs
from outlast.common import environment, machine
from outlast.common.errors import EngineDeadError
from outlast.common.ipc.messages import ModelProfile
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.logs import gib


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
        print("\n`outlast doctor MODEL` also says whether a model fits, and about how fast it runs.")
        return
    print()
    _report("Model", str(args.model))
    config = settings.resolve(dataclasses.replace(args, load_format="dummy")).worker
    if isinstance(profiles := _profiles(config), str):
        _report("Fits", f"no. {profiles}")
        sys.exit(1)
    found, *drafts = profiles
    _report("Runs on", found.description)
    _report("Weights", f"{gib(found.weight_bytes)} for {found.parameters / 1e6:,.0f} million parameters")
    _report("KV cache", f"{gib(found.cache_bytes)} for {found.cache_tokens:,} tokens")
    for draft in drafts:
        _report("Draft", f"{gib(draft.weight_bytes)} of weights, and {gib(draft.cache_bytes)} of KV cache")
    _report("Fits", f"yes, with requests of up to {found.longest_request:,} tokens")
    if config.model.fallback:
        _report("Speed", "not estimated on transformers' model code, where a last check also waits for the weights")
        return
    decode, prefill = _rounded(found.decode_rate), _rounded(found.prefill_rate)
    _report(
        "Speed", f"about {decode} tokens/s for one stream, {prefill} for prompts" + ", without drafts" * bool(drafts)
    )


def _report(subject: str, finding: str) -> None:
    print(f"{subject:10}{finding}", flush=True)


def _rounded(estimate: float) -> str:
    return f"{float(f'{estimate:.2g}'):,g}"


def _profiles(config: WorkerConfig) -> list[ModelProfile] | str:
    """Sizes and times the model in a subprocess. Returns the reason instead if the model is refused."""
    command, message = [sys.executable, "-P", "-m", "outlast.worker.profiling"], msgspec.msgpack.encode(config)
    done = subprocess.run(command, input=message, stdout=subprocess.PIPE, env=environment.for_children())
    if done.returncode:
        raise EngineDeadError(f"Timing the model's layers ended with status {done.returncode}.")
    answer: list[ModelProfile] | str = msgspec.msgpack.decode(done.stdout, type=list[ModelProfile] | str)
    return answer
