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
    """Exits with 1 if the model cannot run."""
    sets = [name for name, runs in _native.instruction_sets().items() if runs]
    _say("Kernels", f"{args.instruction_set or sets[0]}; this processor can run {', '.join(sets)}")
    _say("Cores", f"{settings.thread_count(args)} threads; the machine has {os.cpu_count()} logical CPUs")
    _say(
        "Memory",
        f"{gib(machine.available_memory_bytes())} available; the machine has {gib(psutil.virtual_memory().total)}",
    )
    card = placement.find_gpu()
    _say("GPU", f"none, since {card}" if isinstance(card, str) else f"{card.name}, with {gib(card.memory_bytes)}")
    if not args.model:
        print("\n`outlast doctor MODEL` also says whether a model fits, and about how fast it runs.")
        return
    print()
    _say("Model", str(args.model))
    found = _profile(settings.resolve(dataclasses.replace(args, load_format="dummy")).worker)
    if isinstance(found, str):
        _say("Fits", f"no. {found}")
        sys.exit(1)
    _say("Runs on", found.description)
    _say("Weights", f"{gib(found.weight_bytes)} for {found.parameters / 1e6:,.0f} million parameters")
    _say("KV cache", f"{gib(found.cache_bytes)} for {found.cache_tokens:,} tokens")
    _say("Fits", f"yes, with requests of up to {found.longest_request:,} tokens")
    _say(
        "Speed",
        f"about {_rounded(found.decode_rate)} tokens/s for one stream, {_rounded(found.prefill_rate)} for prompts",
    )


def _say(subject: str, finding: str) -> None:
    print(f"{subject:10}{finding}", flush=True)


def _rounded(estimate: float) -> str:
    return f"{float(f'{estimate:.2g}'):,g}"


def _profile(config: WorkerConfig) -> ModelProfile | str:
    """Or why the model is refused."""
    command, message = [sys.executable, "-P", "-m", "outlast.worker.profiling"], msgspec.msgpack.encode(config)
    done = subprocess.run(command, input=message, stdout=subprocess.PIPE, env=environment.for_children())
    if done.returncode:
        raise EngineDeadError(f"Timing the model's layers ended with status {done.returncode}.")
    answer: ModelProfile | str = msgspec.msgpack.decode(done.stdout, type=ModelProfile | str)
    return answer
