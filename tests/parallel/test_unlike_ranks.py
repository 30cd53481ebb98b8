"""Groups whose GPUs differ: in their model, their free memory, or the kernels that work on them."""

import threading

import pytest

from outlast.backends.cuda.gpu import Gpu
from outlast.backends.torch.ops import TorchOps
from outlast.common.gpu_verdict import PARTS
from outlast.worker.gpu import self_check
from outlast.worker.loading import loader
from tests.cuda.worker import assert_matches, build_worker
from tests.models import test_families as families
from tests.parallel.test_sharding import LIMIT, error_of
from tests.parallel.threads import ranks_as_threads
from tests.support.checkpoints import reference_model

pytestmark = pytest.mark.slow


def is_follower():
    return threading.current_thread() is not threading.main_thread()


def test_unlike_devices_use_the_experts_that_rank_0_chooses(tmp_path, monkeypatch):
    create_backend, route = loader.create_backend, TorchOps.route

    def create_unlike(config, *args):
        backend = create_backend(config, *args)
        backend.description += f", model {config.rank}"
        return backend

    def route_unlike(ops, logits, *args, **kwargs):
        return route(ops, -logits if is_follower() else logits, *args, **kwargs)

    monkeypatch.setattr(loader, "create_backend", create_unlike)
    monkeypatch.setattr(TorchOps, "route", route_unlike)
    assert error_of(tmp_path, reference_model(families.save(tmp_path, "qwen3_moe")), 2) < LIMIT


def test_ranks_agree_on_their_kernels_and_on_the_smallest_cache(tiny, reference, tmp_path, monkeypatch):
    def check_kernels(check):
        if is_follower():
            check._parts.failed["add_norm"] = "its result is wrong"

    def peak_bytes(work):
        work()
        return (1 + 50 * is_follower()) << 20

    gpu = Gpu("cpu")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OUTLAST_GPU_DISABLE", ",".join(set(PARTS) - {"add_norm"}))
    monkeypatch.setattr(gpu, "memory_bytes", lambda share, held_bytes: 440 << 20)
    monkeypatch.setattr(gpu, "peak_bytes", peak_bytes)
    monkeypatch.setattr(self_check._Check, "_check_kernels", check_kernels)
    with ranks_as_threads():
        worker = build_worker(gpu, tiny, dtype="float32", tensor_parallel_size=2, max_num_batched_tokens=40)
        backend, groups = worker.runner.backend, worker.runner._model.cache_layout.groups
        assert not backend.parts.works("add_norm")
        assert worker.ready.cache_blocks * backend.cache_block_bytes(groups) < 5 << 20
        assert_matches(worker, reference, [9], LIMIT)
