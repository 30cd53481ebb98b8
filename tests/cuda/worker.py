"""A worker's parts in this process, on a real or fake GPU of the test's choice."""

import mmap
from unittest import mock

from outlast import EngineArgs
from outlast.api import settings
from outlast.common.ipc.progress import ProgressPage
from outlast.worker import startup
from outlast.worker.stepper import Stepper


def build_worker(gpu, model, **args):
    with mock.patch("outlast.api.placement.choose_backend", return_value="cuda"):
        config = settings.resolve(EngineArgs(model, **args)).worker
    with mock.patch("outlast.backends.cuda.gpu.Gpu", return_value=gpu):
        return startup.build(config, ProgressPage(mmap.mmap(-1, 64)), -1, -1, lambda share: None)


def answer(parts, adds):
    """Runs the requests to their end, and returns every update in order."""
    steps = []
    stepper = Stepper(parts.scheduler, parts.runner, overlaps=True, set_spans=lambda spans: None, send=steps.append)
    parts.scheduler.apply_commands(adds)
    while not stepper.is_idle:
        stepper.step()
    return [update for step in steps for update in step.updates]
