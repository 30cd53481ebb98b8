"""`outlast batch --replicas N`: Ray Data answers the rows, and this process keeps the output and the resume state."""

import asyncio
import functools
import itertools
import logging
import pickle
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlast.api.args import EngineArgs
from outlast.cluster.options import ClusterOptions
from outlast.cluster.plan import Plan, planned
from outlast.common.errors import EngineDeadError
from outlast.frontend.settings import Settings
from outlast.jobs.answer import answer_or_failure
from outlast.jobs.job import run_job
from outlast.jobs.options import BatchOptions
from outlast.jobs.progress import BatchSummary
from outlast.jobs.task import TICK_S, Answers, Needs, Task

_CHUNK_ROWS = 8  # per Ray task. A replica that dies loses only its open tasks


def run_job_on_replicas(
    cluster: ClusterOptions, input_path: Path, output_path: Path, args: EngineArgs, options: BatchOptions
) -> BatchSummary:
    with planned(cluster, args) as plan:
        answer = functools.partial(_answer, plan)
        return run_job(input_path, output_path, args, options, backend=plan.backend, answer=answer)


class _Answerer:
    def __init__(self, plan: Plan, task: Task) -> None:
        self._engine = plan.start_engine()
        self._handler = task.handler(self._engine, plan.args)

    async def __call__(self, chunk: dict[str, bytes]) -> dict[str, bytes]:
        rows = pickle.loads(chunk["rows"])
        answers = await asyncio.gather(*(answer_or_failure(self._handler, row, seed) for _, row, seed in rows))
        return {"answers": pickle.dumps([(at, answer) for (at, _, _), answer in zip(rows, answers, strict=True)])}


def _pipeline(plan: Plan, task: Task, needed: bytes, open_chunks: int) -> Any:
    import ray
    import ray.data

    def read(_: object) -> Iterator[dict[str, list[bytes]]]:
        yield {"rows": [pickle.dumps([])]}  # its answer shows that the model has loaded
        rows = task.rows(lambda at: bool(needed[at]))
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            yield {"rows": [pickle.dumps(chunk)]}

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_min_block_size = context.target_max_block_size = 1  # so that each chunk is a block, and a task
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # where the input is
    pool = ray.data.ActorPoolStrategy(
        size=plan.replicas, max_tasks_in_flight_per_actor=open_chunks, max_concurrent_calls_per_actor=open_chunks
    )
    return (
        ray.data.from_items([0])
        .map_batches(read, num_cpus=0, label_selector=here)
        .map(
            _Answerer,
            fn_constructor_args=(plan, task),
            compute=pool,
            max_task_retries=8,  # or a row that kills its replica would do so for ever
            **plan.resources,
        )
    )


def _answer(plan: Plan, task: Task, resolved: Settings, needs: Needs) -> Answers:
    from outlast.cluster.replicas import last_line

    needed = bytes(map(needs, range(task.dataset.size)))
    rows_each = min(2 * resolved.worker.max_sequences, needed.count(1) // plan.replicas)
    pipeline = _pipeline(plan.pinned_to(resolved), task, needed, max(rows_each // _CHUNK_ROWS, 1))
    arrived: queue.Queue[bytes | Exception | None] = queue.Queue(1024)

    def collect() -> None:
        try:
            for chunk in pipeline.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
                for answers in chunk["answers"].to_pylist():
                    arrived.put(answers)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=collect, name="outlast-collector", daemon=True).start()
    timeout_s = None
    while True:
        try:
            result = arrived.get(timeout=timeout_s)
        except queue.Empty:
            yield None
            continue
        if result is None:
            return
        if isinstance(result, Exception):
            raise EngineDeadError(f"The replicas cannot continue: {last_line(result)}") from result
        yield None
        yield from pickle.loads(result)
        timeout_s = TICK_S
