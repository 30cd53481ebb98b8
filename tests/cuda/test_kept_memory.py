"""Weights and caches that outlive the worker: with --gpu on the real driver, and otherwise on a stand-in for it."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from outlast import LLM, SamplingParams
from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.memory.keeper import Keeper
from outlast.backends.cuda.memory.pools import KeptPool
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.ipc.shelf import Shelf
from outlast.models.loading.checkpoint import Checkpoint
from tests.cuda.worker import ONE_LAYER, answer, build_worker
from tests.models import test_families
from tests.support.checkpoints import save_model
from tests.support.divergence import PROMPT
from tests.support.quantizers import SHAPE, as_gptq
from tests.support.rig import new_progress

pytestmark = pytest.mark.slow

SMALL = {"max_num_seqs": 1, "max_model_len": 64, "dtype": "float32"}
CALLS = ["GetAllocationGranularity", "Create", "ExportToShareableHandle", "ImportFromShareableHandle"]
CALLS += ["AddressReserve", "Map", "SetAccess"]


@pytest.fixture
def shelves(refuse):
    with contextlib.ExitStack() as stack:
        yield tuple(stack.enter_context(contextlib.closing(Shelf.create())) for _ in range(3))


@pytest.fixture
def keeper(gpu, shelves):
    return lambda: Keeper(gpu, Parts(gpu, new_progress(), {}), shelves)


@pytest.fixture
def run(gpu, shelves):
    """Starts a worker, and returns its backend, whether it read the checkpoint, its cache hit and its answer."""
    # Without a GPU the kernels' twins are far faster, and they use the same memory.
    twins = {} if gpu.is_gpu else dict.fromkeys(("add_norm", "activate", "rotate_and_store", "sample", "attention"), "")
    changes = {"shelves": shelves, "verdict": Verdict(failed=twins, machine="an earlier worker's")}

    def start(folder, **more):
        with mock.patch.object(Checkpoint, "read", autospec=True, side_effect=Checkpoint.read) as read:
            worker = build_worker(gpu, folder, changes | more, **SMALL)
        changes["identity"] = worker.ready.identity
        first, *others = answer(
            worker, [Add(1, PROMPT[:41], SequenceParams(prompt_length=41, max_length=44, logprobs=1))]
        )
        scores = [score for update in (first, *others) for score in update.scores]
        return worker, read.called, first.cached_tokens, pytest.approx([each.logprob for each in scores], abs=1e-4)

    return start


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **ONE_LAYER)


def test_the_next_worker_reads_nothing_and_finds_the_blocks(run, llama):
    (first, *fresh, expected), (second, *inherited, got) = run(llama), run(llama, cache_blocks=1)
    assert (fresh, inherited, got.expected) == ([True, 0], [False, 32], expected)
    assert second.ready.cache_blocks == first.ready.cache_blocks
    assert second.ready.verdict.passed == {"kept_memory": 0}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["GPTQ", "recurrent"])
def test_packed_weights_and_snapshots(run, tmp_path, kind):
    if kind == "GPTQ":
        as_gptq(save_model(tmp_path, **SHAPE | ONE_LAYER), desc_act=True)
    else:
        test_families.save(tmp_path, "qwen3_5_moe_text", num_experts=7, linear_num_value_heads=2)
    (first, *_, expected), (_, *inherited, got) = run(tmp_path), run(tmp_path)
    assert (inherited, got.expected) == ([False, 32], expected)
    if kind == "recurrent":
        first.runner.backend._kept_pools["states"].rows[:, -1] ^= 1
        _, _, cached, got = run(tmp_path)
        assert (cached, got.expected) == (0, expected)


def test_what_a_dying_worker_damaged_is_made_again(run, llama):
    worker, *_, expected = run(llama)
    worker.runner.backend._kept_pools["blocks"].rows[1, 77] ^= 0x40
    worker.runner.backend._weight_memory._memory[3] ^= 0x40
    _, *made, got = run(llama)
    assert (made, got.expected) == ([True, 16], expected)
    assert run(llama)[1:3] == (False, 32)


def test_a_block_whose_step_never_ran_is_not_taken_for_its_last_contents(gpu, keeper):
    def pool():
        return KeptPool(gpu, keeper().region("blocks", "", 3 * 40, 3), 3, 32)

    first = pool()
    first.seal(np.arange(3, dtype=np.int32))
    with mock.patch.object(first, "_checksums"):  # the host gets ahead, and the GPU never follows
        first.seal(np.array([1], np.int32))
    first.memory.records[:] = 7
    assert pool().memory.records[:, 0].tolist() == [7, 0, 7]


def held_allocations():
    process = psutil.Process()
    links = [os.path.realpath(each) for each in Path(f"/proc/{process.pid}/fd").iterdir()]
    return sum("stand-in-gpu" in name for name in links + [each.path for each in process.memory_maps(grouped=False)])


@pytest.mark.parametrize("call", CALLS)
def test_a_refusal_keeps_nothing_and_names_the_call(keeper, shelves, refuse, call):
    first, before = keeper(), held_allocations()
    refuse(f"cuMem{call}")
    assert first.region("weights", "", 800) is None
    assert f"cuMem{call} gave CUDA_ERROR_NOT_SUPPORTED" in first._parts.failed["kept_memory"]
    assert (held_allocations(), keeper()._parts.works("kept_memory")) == (before, False)
    with shelves[0].peek() as left:
        assert left == (b"", [])


def test_a_worker_that_cannot_import_reloads(run, llama, refuse):
    expected = run(llama)[-1]
    refuse("cuMemImportFromShareableHandle")
    worker, *made, got = run(llama)
    assert (made, got.expected, "kept_memory" in worker.ready.verdict.failed) == ([True, 0], expected, True)


def test_another_form_replaces_what_was_kept(keeper):
    keeper().region("blocks", "a", 800, 5).memory.fill_(9)
    again, other = keeper().region("blocks", "a", 800, 5), keeper().region("blocks", "a", 800, 4)
    assert (again.is_inherited, again.memory.tolist(), other.is_inherited) == (True, [9] * 800, False)
    assert keeper().label("blocks").rows == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("action", ["SIGKILL", "device assert", "no memory"])
def test_a_stream_outlives_its_worker_and_its_checkpoint(tmp_path, faults, refuse, on_gpu, action):
    folder, params = save_model(tmp_path / "model", **ONE_LAYER), SamplingParams(temperature=0, max_tokens=6)
    with LLM(folder, device="cuda", **SMALL) as llm:
        [expected] = llm.generate([PROMPT[:40]], params, use_tqdm=False)
        with open(f"{folder}/model.safetensors", "r+b") as file:
            file.write(bytes(os.path.getsize(file.name)))
        faults.add("segfault" if action == "device assert" and not on_gpu else action, position=42)
        [got] = llm.generate([PROMPT[:40]], params, use_tqdm=False)
        assert (got.outputs[0].token_ids, sum(llm.stats().restarts.values())) == (expected.outputs[0].token_ids, 1)
        [other] = llm.generate([PROMPT[:33]], SamplingParams(max_tokens=1), use_tqdm=False)
        assert other.num_cached_tokens == 32
