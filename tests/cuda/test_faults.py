"""What a GPU brings and a CPU does not: late faults, processes that will not die, and memory to measure."""

import asyncio
import itertools
import json
import os
import signal
from unittest import mock

import pytest
import torch

from benchmarks.random_checkpoints import CONFIGS
from outlast import EngineArgs, EngineDeadError, SamplingParams
from outlast.api.resolving import settings
from outlast.backends.cuda.backend import CudaBackend
from outlast.backends.cuda.gpu import Gpu
from outlast.common.fair_queue import Share
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.engine.executors import worker_process
from outlast.models.loading.dummy import reader_of
from outlast.models.registry import describe
from outlast.worker.gpu import self_check
from outlast.worker.loading import sizing
from outlast.worker.plan import LoadAdapter, StepPlan
from outlast.worker.stepper import Stepper
from tests.cuda.planted import LAUNCHERS
from tests.cuda.worker import build_worker
from tests.support import run_all, wait_until
from tests.support.rig import new_progress

ON_TWINS = {"verdict": Verdict(failed=dict.fromkeys(LAUNCHERS, ""), machine="an earlier worker's")}


class LateGpu(Gpu):
    """It knows which sequences its queued work is for, until the host has waited for that work."""

    def __init__(self):
        super().__init__("cpu")
        self.queued, self._numbers = {}, itertools.count()

    def queue(self, sequence_ids):
        self.queued[next(self._numbers)] = set(sequence_ids)

    def fence(self):
        before = list(self.queued)
        return lambda: [self.queued.pop(number, None) for number in before]


def test_a_request_is_a_suspect_for_as_long_as_the_gpu_works_for_it(tiny):
    """A prompt's first chunks sample nothing, so no result makes the host wait for them."""
    gpu, noted = LateGpu(), []
    scheduler, runner, *_ = build_worker(gpu, tiny, ON_TWINS, dtype="float32", max_num_batched_tokens=8)

    def set_spans(spans):
        noted.append(suspects := {sequence_id for sequence_id, _, _ in spans})
        assert suspects >= set().union(*gpu.queued.values())

    def forward(plan, run=runner.forward):
        gpu.queue(chunk.sequence_id for chunk in plan.chunks)
        run(plan)

    runner.forward, runner._progress = forward, mock.Mock(set_spans=set_spans)
    runner.backend.load_adapter = lambda *_: gpu.queue([9])
    stepper = Stepper(scheduler, runner, overlaps=True, set_spans=set_spans, send=lambda step: None)
    scheduler.apply_commands(
        [
            Add(n, [n] * size, SequenceParams(prompt_length=size, max_length=300), share=Share(n))
            for n, size in ((1, 50), (2, 250))
        ]
    )
    for step in range(9):
        stepper.step()
        if step == 4:
            assert gpu.queued, "a step was meant to be in flight"
            with mock.patch("outlast.worker.execution.adapters.AdapterFiles"):
                runner.prepare(StepPlan(tasks=(LoadAdapter(9, mock.Mock(), 1),)))
    assert {1} in noted
    assert {2} in noted, "the two prompts were meant to take turns"
    assert {9} in noted


@pytest.mark.slow
def test_a_worker_that_will_not_die_is_reported_and_waited_for(new_engine, monkeypatch):
    engine, job = new_engine(stall_timeout=1), ("A", SamplingParams(temperature=0, max_tokens=4))
    [expected], pid = run_all(engine, [job]), engine.stats().worker_pid
    monkeypatch.setattr(worker_process, "_EXIT_S", 0.1)
    engine._engine.executor._worker._process.kill = lambda: None  # as if it were inside the driver
    os.kill(pid, signal.SIGSTOP)

    async def main():
        answer = asyncio.create_task(asyncio.to_thread(run_all, engine, [job]))
        await asyncio.to_thread(wait_until, lambda: engine.errored)
        with pytest.raises(EngineDeadError, match=f"Worker {pid} was killed and has not ended"):
            await engine.check_health()
        await asyncio.sleep(0.6)
        assert engine.stats().worker_pid is None, "two workers must not share the memory"
        os.kill(pid, signal.SIGKILL)
        return await answer

    assert asyncio.run(main())[0].outputs == expected.outputs
    assert not engine.errored


def test_attention_never_goes_to_cudnn(gpu):
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_the_cache_takes_what_the_measured_step_leaves(tiny, monkeypatch, replaced):
    gpu = Gpu("cpu")
    monkeypatch.setenv("OUTLAST_GPU_DISABLE", ",".join(LAUNCHERS))
    replaced.update(LAUNCHERS)
    monkeypatch.setattr(gpu, "memory_bytes", lambda share, held_bytes: 500 << 20)
    monkeypatch.setattr(self_check._Check, "_check_kernels", lambda check: None)

    def cache_bytes(peak, **args):
        def measure(work):
            with mock.patch.object(self_check.ForwardPass, "write", autospec=True, side_effect=write):
                work()
            return peak

        monkeypatch.setattr(gpu, "peak_bytes", measure)
        worker = build_worker(gpu, tiny, dtype="float32", max_num_seqs=999, max_num_batched_tokens=40, **args)
        return worker.ready.cache_blocks * worker.runner.backend.cache_block_bytes(
            worker.runner._model.cache_layout.groups
        )

    def write(model_pass, chunks, original=self_check.ForwardPass.write):
        assert sum(len(chunk.token_ids) for chunk in chunks) == 40
        original(model_pass, chunks)

    assert cache_bytes(1 << 20) - cache_bytes(51 << 20, max_model_len=2000) == pytest.approx(50 << 20, rel=1e-3)


def test_gpt_oss_120b_fits_80_gb(tmp_path):
    config = CONFIGS["gpt-oss"]().to_dict() | {"num_hidden_layers": 36, "num_local_experts": 128, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with mock.patch("outlast.api.resolving.placement.choose_backend", return_value="cuda"):
        worker = settings.resolve(EngineArgs(tmp_path, load_format="dummy")).worker
    backend, (_, model) = (
        CudaBackend(Gpu("meta"), dtype="bfloat16", threads=1, progress=new_progress()),
        describe(worker.model),
    )
    backend.traits = backend.traits._replace(gpu_memory_bytes=int(0.92 * (81559 << 20)) - (512 << 20))  # an H100's
    sizes = sizing.sizes_of(model, worker, backend, reader_of(worker.model, model, lambda share: None))
    assert sizes.weight_bytes < 1.03 * 65.3e9  # its published checkpoint
    assert sizes.cache_tokens > 131072 // 2
