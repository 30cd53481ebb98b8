"""Experts on the CPU's kernels beside the torch backend, and the choice of how many."""

import os
import shutil

import psutil
import pytest
from msgspec.structs import replace

from outlast import LLM, EngineArgs, InvalidInputError
from outlast.api.resolving import large_models, settings
from outlast.backends.cpu import weight_file
from outlast.backends.cuda.backend import CudaBackend
from outlast.backends.cuda.gpu import Gpu
from outlast.common.gpu_verdict import PARTS, Verdict
from outlast.common.machine import memory_file
from outlast.models.registry import describe
from outlast.worker import startup
from outlast.worker.loading import loader
from outlast.worker.loading.share import share_of
from tests.cuda.ahead_of_time import AbsentGpu
from tests.cuda.conftest import stand_in_driver as stand_in_driver
from tests.cuda.worker import assert_matches
from tests.models import layer_kinds
from tests.models import test_families as families
from tests.parallel.test_groups import JOBS, restarts, struck_midway, tokens
from tests.parallel.test_sharding import cases, save_quantized
from tests.support import jobs, published, run_all, wait_until
from tests.support.checkpoints import reference_model
from tests.support.divergence import PROMPT, SCORED, divergence_of
from tests.support.rig import new_progress

pytestmark = pytest.mark.slow

ROUNDING = 0.02  # of logprobs, by the native kernels' 12 bits
GIB = 1 << 30


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its first and third layers have experts."""
    return families.save(tmp_path_factory.mktemp("mixture"), "qwen3_moe")


def build(folder, **args):
    config = settings.resolve(EngineArgs(str(folder), num_threads=1, **args), "torch").worker
    return startup.build(config, new_progress(), memory_file("weights"), -1, lambda share: None)


@pytest.mark.parametrize(
    "variant",
    cases(["gpt_oss", "qwen3_next", "gemma4_text with experts", "nemotron_h 3 Ultra", "lfm2_moe"], ["gpt_oss"]),
)
def test_each_kind_of_expert_matches_transformers(tmp_path, variant):
    (families if variant in families.VARIANTS else layer_kinds).save(tmp_path, variant)
    worker = build(tmp_path, n_cpu_moe=99)
    assert not any("experts" in weight.parts[0][0].replace("shared_", "-", 1).split(".") for weight in held(worker))
    assert_matches(worker, reference_model(tmp_path), [30, 1, 7], ROUNDING)


def held(worker):
    return worker.runner.backend._loaded.weights


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["MXFP4 experts", "FP8 experts"])
def test_quantized_experts(tmp_path, name):
    reference = save_quantized(tmp_path, name)
    assert_matches(build(tmp_path, n_cpu_moe=99), reference, [30, 1], 0.15)  # activations have 8 bits


@pytest.mark.parametrize(
    ("args", "layers"),
    [({"n_cpu_moe": 2}, [0]), ({"cpu_offload_gb": 1e-5}, [0]), ({"cpu_offload_gb": 2e-4}, [0, 2]), ({}, [])],
)
def test_the_options_say_which_layers_move(mixture, args, layers):
    worker = build(mixture, **args)
    names = [weight.parts[0][0] for weight in held(worker)]
    assert [at for at in (0, 2) if f"model.layers.{at}.mlp.experts.0.down_proj.weight" not in names] == layers
    assert ("layers run on the CPU" in worker.ready.description) == bool(layers)
    assert_matches(worker, reference_model(mixture), [9], ROUNDING)


def test_the_experts_outlive_a_kill(new_engine, mixture, tmp_path):
    shutil.copytree(mixture, tmp_path, dirs_exist_ok=True)
    engine = new_engine(str(tmp_path), backend="torch", n_cpu_moe=3)
    expected, (_, model) = tokens(run_all(engine, JOBS)), describe(source := engine._engine.settings.worker.model)
    stored = source.tensors[model.experts()[0].down[0].parts[0][0]]
    with open(stored.path, "r+b") as file:  # a worker that read them again would refuse to go on
        file.seek(stored.offset)
        file.write(bytes(1000))
    assert struck_midway(engine, psutil.Process(engine.stats().worker_pid).kill) == expected
    assert wait_until(lambda: restarts(engine)) == {"killed": 1}


@pytest.mark.exhaustive
def test_the_gpus_path_in_tritons_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = families.save(tmp_path, "gpt_oss", num_attention_heads=2, num_key_value_heads=1)
    params, small = SCORED.clone(), {"max_num_seqs": 2, "max_model_len": 32, "max_num_batched_tokens": 16}
    params.max_tokens = 3
    with LLM(folder, device="cuda", dtype="float32", n_cpu_moe=1, max_logprobs=-1, **small) as llm:
        [result] = llm.generate([PROMPT[:20]], params, use_tqdm=False)
        assert llm._engine.executor.supervisor.config.verdict.failed.keys() <= {"kept_memory"}
    assert divergence_of(result, reference_model(folder)) < 2e-5


@pytest.mark.exhaustive
def test_moved_experts_and_a_gpus_kept_memory_both_outlive_a_kill(
    new_engine, mixture, tmp_path, monkeypatch, stand_in_driver
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_driver.parent), prepend=os.pathsep)
    monkeypatch.setenv("REFUSED", str(tmp_path / "refused"))
    monkeypatch.setenv("OUTLAST_GPU_DISABLE", ",".join(set(PARTS) - {"kept_memory"}))
    folder = shutil.copytree(mixture, tmp_path / "model")
    engine = new_engine(str(folder), device="cuda", dtype="float32", n_cpu_moe=1, max_num_seqs=4)
    expected, (_, model) = tokens(run_all(engine, JOBS)), describe(source := engine._engine.settings.worker.model)
    for experts in model.experts():  # one layer's are on each side
        stored = source.tensors[experts.down[0].parts[0][0]]
        with open(stored.path, "r+b") as file:
            file.seek(stored.offset)
            file.write(bytes(1000))
    assert struck_midway(engine, psutil.Process(engine.stats().worker_pid).kill) == expected
    assert wait_until(lambda: restarts(engine)) == {"killed": 1}


def test_a_gpus_start_compiles_no_moved_experts_and_counts_their_loading_as_progress(mixture, monkeypatch):
    """The interpreter compiles nothing, so this starts on the meta device, as after an earlier worker's self-check."""
    config = settings.resolve(EngineArgs(str(mixture), n_cpu_moe=3), "cuda").worker
    config, progress, may_spin = replace(config, verdict=Verdict(machine="a GPU")), new_progress(), []
    monkeypatch.setattr("outlast.backends.cuda.gpu.Gpu", lambda name: AbsentGpu(90))
    monkeypatch.setattr(weight_file, "place_pages", lambda *args: may_spin.append(progress.may_spin))
    monkeypatch.setattr(loader, "_probe", lambda *args: None)
    worker = startup.build(config, progress, memory_file("weights"), -1, lambda share: None)
    assert worker.ready.cpu_layers == 3
    assert (may_spin, progress.may_spin) == ([False], True)


def on_a_gpu(folder, name, gpu_gib, host_gib):
    shutil.copy(published.config_files()[name], folder / "config.json")
    config = settings.resolve(EngineArgs(str(folder), load_format="dummy"), "cuda").worker
    config, progress = replace(config, memory_bytes=host_gib * GIB), new_progress()
    backend = CudaBackend(Gpu("meta"), dtype="bfloat16", threads=1, progress=progress)
    backend.traits = backend.traits._replace(gpu_memory_bytes=int((0.92 * gpu_gib - 0.5) * GIB))
    share = share_of(describe(config.model)[1], config, backend, progress)
    return share.offload, share.sizes(config, backend)


def test_gpt_oss_120b_fits_24_gb_beside_64_gb(tmp_path):
    offload, sizes = on_a_gpu(tmp_path, "openai--gpt-oss-120b", 24, 60)
    assert 24 < offload.layers < 30
    assert sizes.geometry.tokens_held(sizes.blocks) >= 32768
    assert offload.host_bytes + sizes.weight_bytes == pytest.approx(65.3e9, rel=0.03)  # its published checkpoint


def test_a_model_that_fits_stays_on_the_gpu_and_one_that_fits_nowhere_is_refused(tmp_path):
    assert not on_a_gpu(tmp_path, "openai--gpt-oss-20b", 24, 60)[0].layers
    with pytest.raises(InvalidInputError, match=r"GiB of host memory for the experts of \d+ layers, and 2\.0+ GiB"):
        on_a_gpu(tmp_path, "openai--gpt-oss-20b", 12, 2)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"n_cpu_moe": 1, "cpu_offload_gb": 1}, "set one"),
        ({"n_cpu_moe": 1, "tensor_parallel_size": 2}, "n_cpu_moe with tensor_parallel_size is not supported"),
        ({"n_cpu_moe": -1}, "n_cpu_moe"),
        ({"cpu_offload_gb": float("nan")}, "cpu_offload_gb"),
        ({"tensor_parallel_size": -2}, "tensor_parallel_size"),
    ],
)
def test_what_cannot_work_is_refused(mixture, args, cause):
    with pytest.raises(InvalidInputError, match=cause):
        settings.resolve(EngineArgs(mixture, **args), "cuda")


def test_a_cpu_goes_on_without_ranks_that_it_cannot_have(mixture, monkeypatch):
    both = EngineArgs(mixture, tensor_parallel_size=2, cpu_offload_gb=1)
    assert large_models.read_options(both, "torch", is_local=True) == (1, None, GIB)
    monkeypatch.setattr(large_models.machine, "HAS_TENSOR_PARALLELISM", False)
    assert large_models.read_options(EngineArgs(mixture, tensor_parallel_size=2), "torch", is_local=True).ranks == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("flag", "line"), [("--n-cpu-moe=1", "experts of 1 of 3 layers"), ("-tp=2", "2, each with")])
def test_the_doctor_says_what_goes_where(mixture, flag, line):
    status, output, *_ = jobs.run(mixture, "--backend=torch", *flag.split("="), command="doctor")
    assert not status
    assert line in output
