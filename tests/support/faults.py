"""Makes a real worker misbehave at a chosen point. The product has no hooks: injection/sitecustomize.py loads this."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

VARIABLE = "OUTLAST_TEST_FAULTS"
INJECTION = Path(__file__).parent / "injection"


class Faults:
    """The test's side. Each rule is a file, which workers read at every chance."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, action, *, at="step", position=None, token=None, times=1):
        """`at` is a place in `install`. A step must compute `position` of a sequence with `token`."""
        rule = {"action": action, "at": at, "position": position, "token": token, "times": times}
        draft = self.folder / "draft"
        draft.write_text(json.dumps(rule))
        draft.rename(self.folder / f"{time.monotonic_ns()}.rule")

    def clear(self):
        for path in self.folder.glob("*.rule"):
            path.unlink()

    @property
    def fired(self):
        return sum(path.stat().st_size for path in self.folder.glob("*.fired"))


def install():
    from outlast.backends.cpu.backend import CpuBackend
    from outlast.backends.cpu.ops import EagerOps
    from outlast.common.ipc.progress import ProgressPage
    from outlast.models.loading.checkpoint import Checkpoint
    from outlast.worker.execution.grammars import Matcher
    from outlast.worker.execution.pooling_runner import PoolingRunner
    from outlast.worker.execution.runner import ModelRunner
    from outlast.worker.speculation.draft_model import DraftModel

    def before(owner, name, at, when=lambda *args: True):
        original = getattr(owner, name)

        def wrapped(self, *args, **kwargs):
            if when(*args):
                _fire_rules(at, self, args[0].chunks if at == "step" else None)
            return original(self, *args, **kwargs)

        setattr(owner, name, wrapped)

    before(CpuBackend, "__init__", "start")
    before(Checkpoint, "read", "load")
    before(EagerOps, "dense_attention", "vision")
    before(ProgressPage, "set_spans", "progress")
    before(ModelRunner, "forward", "step")
    before(PoolingRunner, "forward", "step")
    before(ModelRunner, "forward", "drafts", lambda plan: any(chunk.samples > 1 for chunk in plan.chunks))
    before(DraftModel, "guess", "guess")
    before(Matcher, "allowed_after", "grammar", lambda token_ids, prompt_length: len(token_ids) > prompt_length)


def _fire_rules(at, owner, chunks):
    for path in sorted(Path(os.environ[VARIABLE]).glob("*.rule")):
        rule, counter = json.loads(path.read_text()), path.with_suffix(".fired")
        if rule["at"] != at or (counter.exists() and counter.stat().st_size >= rule["times"]):
            continue
        victim = next((chunk for chunk in chunks or () if _matches(rule, owner, chunk)), None)
        if victim or at != "step":
            with counter.open("a") as file:
                file.write("x")
            _act(rule["action"], owner, victim)


def _matches(rule, runner, chunk):
    is_probe, sequence = chunk.sequence_id == 0, runner._states.get(chunk.sequence_id)
    prompt = sequence.token_ids[: sequence.params.prompt_length] if sequence else chunk.token_ids  # of a pooling model
    return (
        not is_probe
        and (rule["position"] is None or chunk.start <= rule["position"] < chunk.end)
        and (rule["token"] is None or rule["token"] in prompt)
    )


def _act(action, owner, chunk):
    match action:
        case "segfault":
            ctypes.string_at(0)
        case "hang":
            time.sleep(3600)
        case "dawdle":
            time.sleep(0.02)
        case "crawl":  # a step of three seconds, in which work goes on
            for _ in range(30):
                time.sleep(0.1)
                owner.advance()
        case "count":
            pass
        case "raise":
            raise RuntimeError("planted failure")
        case "no memory":
            raise MemoryError("planted shortage")
        case "device assert" | "spin" | "too large":
            _cause_gpu_fault(action)
        case "nan":
            owner.backend._loaded.caches[0].units[memoryview(chunk.block_tables[0]).cast("i")[0]] = 0x7FC00000
        case _:
            os.kill(os.getpid(), signal.Signals[action])


def _cause_gpu_fault(how):
    """Each fault ends with the process, and leaves the GPU usable."""
    import torch

    if how == "device assert":
        torch._assert_async(torch.zeros(1, device="cuda"))
    elif how == "spin":
        torch.cuda._sleep(30 * 10**9)  # cycles, so about 20 s
    else:
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
