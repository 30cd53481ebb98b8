"""Shows how a step of one row would split over many threads, on a machine that has few.

    python -m benchmarks.scaling --num-threads 64 --model MODEL [flags of `outlast serve`]

The step is cut into tasks for that many threads. One thread then runs and times them all, and each task is dealt to
the first thread that is free. The result is an estimate: it knows nothing of memory bandwidth or of a barrier's cost.
"""

import argparse
import heapq
import mmap
import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from outlast import EngineArgs, _native
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import Sampling, SequenceParams
from outlast.worker import startup
from outlast.worker.stepper import Stepper

STEPS = 20


def operations_in(trace: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the seconds of each operation's tasks."""
    at = 0
    while count := int(trace[at]):
        yield trace[at + 1 : at + 1 + count]
        at += 1 + count


def makespan(tasks: np.ndarray, threads: int) -> float:
    ends = [0.0] * threads
    for seconds in tasks.tolist():
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=1900, help="the tokens before the step")
    options = EngineArgs.add_cli_args(parser).parse_args()
    options.speculation = False
    config, progress = settings.resolve(EngineArgs.from_cli_args(options)).worker, ProgressPage(mmap.mmap(-1, 4096))
    files = map(_native.create_memory_file, ("weights", "cache"))
    scheduler, runner, *_ = startup.build(config, progress, *files, lambda share: None)
    device, sent = runner.backend._device, []
    stepper = Stepper(scheduler, runner, overlaps=False, set_spans=progress.set_spans, send=sent.append)
    sampling = Sampling(temperature=0.8, top_p=0.95)
    params = SequenceParams(prompt_length=options.context, max_length=options.context + 2 * STEPS, sampling=sampling)
    scheduler.apply_commands([Add(1, list(range(300, 300 + options.context)), params)])
    while not any(update.token_ids for step in sent for update in step.updates):
        stepper.step()

    traces, outside = np.zeros((STEPS, 1 << 20), np.float32), []
    for trace in traces:
        device.trace(trace)
        device.take_kernel_seconds()
        start = time.perf_counter()
        stepper.step()
        outside.append(time.perf_counter() - start - sum(device.take_kernel_seconds().values()))
    device.trace(None)

    operations, threads = list(operations_in(np.median(traces, axis=0))), config.threads
    by_count = defaultdict(list)
    for tasks in operations:
        by_count[len(tasks)].append(tasks)
    serial, python = sum(float(tasks[0]) for tasks in by_count.pop(1, [])), float(np.median(outside))
    work = parallel = 0.0
    for count, alike in sorted(by_count.items()):
        total, longest = sum(float(tasks.sum()) for tasks in alike), sum(makespan(tasks, threads) for tasks in alike)
        work, parallel = work + total, parallel + longest
        print(f"{len(alike)} operations of {count} tasks: {total * 1e3:.2f} ms, {total / longest / threads:.0%} even")
    print(f"{sum(map(len, by_count.values()))} barriers, {work * 1e3:.1f} ms, {work / parallel / threads:.0%} even")
    print(f"Serial: {serial * 1e6:.0f} µs of kernels, and {python * 1e6:.0f} µs of Python")
    print(f"Estimated speedup on {threads} threads: {(work + serial + python) / (parallel + serial + python):.1f}")


if __name__ == "__main__":
    main()
