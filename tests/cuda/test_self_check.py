"""Planted faults, which the self-check must find. The answers must then still be those of transformers."""

import dataclasses
from typing import get_args

import pytest
import torch

from outlast import LLM, InvalidInputError, SamplingParams
from outlast.backends.cuda.checks import sampler
from outlast.backends.cuda.checks.kernels import LIMITS, relative_error
from outlast.backends.cuda.checks.parts import Parts
from outlast.backends.cuda.kernels import attention, pdl
from outlast.backends.torch.sampling import sample_row
from outlast.common import gpu_verdict
from outlast.worker.gpu import self_check
from tests.cuda import planted
from tests.cuda.worker import ONE_LAYER, assert_matches, build_worker
from tests.models import layer_kinds, test_families
from tests.support import jobs
from tests.support.checkpoints import edit_tensors, reference_model, save_model
from tests.support.divergence import PROMPT, divergence_of
from tests.support.quantizers import SHAPE, as_gptq
from tests.support.rig import new_progress

pytestmark = pytest.mark.slow

SMALL = {"max_num_seqs": 2, "max_model_len": 24, "max_num_batched_tokens": 8, "dtype": "float32"}
HAS = {
    "llama": ["add_norm", "activate", "rotate_and_store", "attention", "sample"],
    "gemma2 in GPTQ": ["soft_cap", "quantized_matmul", "dequantize"],
    "qwen3_5_moe_text": ["experts", "convolve", "delta_rule"],
    "nemotron_h 3 Nano": ["selective_scan"],
    "deepseek_v3": ["store_latents"],
}


def save(folder, kind):
    """Returns the reference."""
    if kind == "gemma2 in GPTQ":
        return as_gptq(save_model(folder, "gemma2", **SHAPE | ONE_LAYER), desc_act=True)
    if kind == "llama":
        return reference_model(save_model(folder, **ONE_LAYER))
    if kind in layer_kinds.VARIANTS:
        fewer = {"mamba_num_heads": 4, "n_groups": 2, "num_experts_per_tok": 2} if "nemotron" in kind else {}
        return reference_model(layer_kinds.save(folder, kind, **fewer))
    return reference_model(test_families.save(folder, kind, num_experts=7, linear_num_value_heads=2))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("llama")), save(folder, "llama")


def test_every_kernel_has_a_planted_fault():
    assert set().union(*HAS.values()) == planted.LAUNCHERS.keys() == set(get_args(gpu_verdict.Kernel))


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        pytest.param(kind, part, marks=() if part == "attention" else pytest.mark.exhaustive)
        for kind in HAS
        for part in HAS[kind]
    ],
)
def test_one_wrong_number_replaces_that_kernel_alone(gpu, tmp_path, monkeypatch, replaced, kind, part):
    reference = save(tmp_path, kind)
    planted.plant(part, planted.one_wrong_number, monkeypatch.setattr)
    replaced.add(part)
    worker = build_worker(gpu, tmp_path, **SMALL)
    assert list(worker.ready.verdict.failed) == [part]
    assert "its result is wrong" in worker.ready.verdict.failed[part]
    assert set(HAS[kind]) - {part} <= worker.ready.verdict.passed.keys()
    assert_matches(worker, reference, lengths=(9, 2))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", HAS)
def test_a_model_runs_although_no_kernel_compiles(gpu, tmp_path, monkeypatch, replaced, kind):
    reference = save(tmp_path, kind)
    for part in planted.LAUNCHERS:
        planted.plant(part, planted.no_compile, monkeypatch.setattr)
    replaced.update(planted.LAUNCHERS)
    worker = build_worker(gpu, tmp_path, **SMALL)
    assert set(HAS[kind]) <= worker.ready.verdict.failed.keys()
    assert set(worker.ready.verdict.failed.values()) == {"it does not compile (NameError: planted in the compiler)"}
    assert_matches(worker, reference, lengths=(9, 2))


@pytest.mark.parametrize("dtype", LIMITS)
def test_rounding_passes_and_small_faults_do_not(dtype):
    exact = torch.randn(64, 14336, generator=torch.Generator().manual_seed(0))
    one_zero, swapped = exact.clone(), exact.clone()
    one_zero[5, exact[5].argmax()], swapped[:2] = 0, exact[[1, 0]]
    assert relative_error(exact.to(dtype), exact) < LIMITS[dtype] / 8
    assert all(relative_error(wrong.to(dtype), exact) > LIMITS[dtype] for wrong in (one_zero, swapped, 1.03 * exact))


@pytest.mark.exhaustive
def test_attention_that_ignores_its_soft_cap(gpu, tmp_path, monkeypatch, replaced):
    """At Gemma 2's cap and under bfloat16's limit, which scores of about 1 would pass."""
    save_model(tmp_path, "gemma2", **ONE_LAYER, attn_logit_softcapping=50.0, head_dim=64, query_pre_attn_scalar=64)
    attend = attention.attention
    monkeypatch.setattr(attention, "attention", lambda *args, **rule: attend(*args, **rule | {"soft_cap": 0}))
    monkeypatch.setitem(LIMITS, torch.float32, LIMITS[torch.bfloat16])
    replaced.add("attention")
    assert list(build_worker(gpu, tmp_path, **SMALL).ready.verdict.failed) == ["attention"]


@pytest.mark.exhaustive
def test_a_large_attention_scale_on_an_int8_cache_passes(gpu, tmp_path):
    """As in Gemma 4. Random queries of the usual size would give scores so large that rounding decides the result."""
    save_model(tmp_path, "granite", **ONE_LAYER, head_dim=512, attention_multiplier=4.0)
    sizes = {"max_num_seqs": 2, "max_model_len": 64, "max_num_batched_tokens": 64, "enforce_eager": True}
    worker = build_worker(gpu, tmp_path, dtype="float16", kv_cache_dtype="int8", **sizes)
    assert "attention" in worker.ready.verdict.passed


@pytest.mark.exhaustive
@pytest.mark.parametrize(("drift", "passes"), [(-1e-5, True), (1e-5, True), (0.2, False)])
def test_the_samplers_sums_may_round(gpu, monkeypatch, drift, passes):
    """At gpt-oss's vocabulary."""

    def drifting(gpu, logits, rows, token_ids):
        moved = (dataclasses.replace(row, uniform=(row.uniform + drift) % 1) for row in rows)
        return map(sample_row, logits.cpu(), moved)

    monkeypatch.setattr(sampler, "sample", drifting)
    sampler.check_sampler(gpu, parts := Parts(gpu, new_progress(), {}), 201088, torch.bfloat16)
    assert parts.works("sample") == passes


@pytest.mark.exhaustive
def test_an_error_of_the_machines_is_not_held_against_a_kernel(gpu, llama, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        planted.plant("activate", full_disk, patch.setattr)
        assert "No space left" in build_worker(gpu, llama[0], **SMALL).ready.verdict.failed["activate"]
    assert "activate" in build_worker(gpu, llama[0], **SMALL).ready.verdict.passed


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_pdls_fault", [False, True])
def test_a_graph_that_replays_wrongly(gpu, llama, monkeypatch, replaced, is_pdls_fault):
    """PDL is given up first, and then graphs."""
    capture = gpu.capture

    def stale(work, pool):
        return (lambda: None) if pdl.uses_pdl() or not is_pdls_fault else capture(work, pool)

    monkeypatch.setattr(gpu, "capture", stale)
    monkeypatch.setattr(pdl, "_has_pdl", lambda: is_pdls_fault and (not gpu.is_gpu or pdl.compiles_for(90)))
    if is_pdls_fault and not pdl._has_pdl():
        pytest.skip("this GPU has no PDL")
    replaced.add(part := "pdl" if is_pdls_fault else "graphs")
    worker = build_worker(gpu, llama[0], **SMALL)
    assert list(worker.ready.verdict.failed) == [part]
    assert ("CUDA graphs" in worker.ready.description, pdl.uses_pdl()) == (is_pdls_fault, False)
    assert_matches(worker, llama[1], lengths=(3, 2))


def test_a_verdict_is_kept_until_something_changes(gpu, llama, monkeypatch, replaced):
    runs = []
    replaced.update(["attention", "sample"])

    def run(check):
        runs.append(check._parts.failed.setdefault("attention", "it was planted"))
        return 0

    def is_checked(**args):
        before = len(runs)
        assert "attention" in build_worker(gpu, llama[0], **SMALL | args).ready.verdict.failed
        return len(runs) > before

    monkeypatch.setattr(self_check._Check, "run", run)
    assert (is_checked(), is_checked(), is_checked(dtype="float16")) == (True, False, True)
    monkeypatch.setattr(gpu, "describe", lambda: "another driver")
    assert is_checked()
    monkeypatch.setattr(self_check, "_SOURCES", self_check._SOURCES[1:])
    assert is_checked()
    for path in gpu_verdict.stored():
        path.write_text(path.read_text()[:-1])
    assert (is_checked(), is_checked()) == (True, False)
    monkeypatch.setenv("OUTLAST_GPU_DISABLE", "sample")
    assert is_checked()
    monkeypatch.setenv("XDG_CACHE_HOME", str(llama[0] / "config.json"))  # which is no folder
    assert (is_checked(), is_checked()) == (True, True)
    monkeypatch.setenv("OUTLAST_GPU_DISABLE", "atention")
    with pytest.raises(InvalidInputError, match=r"OUTLAST_GPU_DISABLE.*'attention'"):
        is_checked()


@pytest.mark.exhaustive
def test_damaged_weights_leave_no_verdict(gpu, tmp_path):
    save(tmp_path, "llama")
    edit_tensors(tmp_path, {"model.norm.weight": torch.full([102], torch.nan)})
    with pytest.raises(InvalidInputError, match="weights are damaged"):
        build_worker(gpu, tmp_path, **SMALL)
    assert gpu_verdict.stored() == {}


def lines_and_divergence(llama, caplog, **args):
    caplog.clear()
    with LLM(llama[0], device="cuda", max_logprobs=-1, **SMALL | args) as llm:
        params = SamplingParams(max_tokens=3, logprobs=-1, prompt_logprobs=-1)
        [result] = llm.generate([PROMPT[:9]], params, use_tqdm=False)
        assert not any(llm.stats().restarts.values())
    lines = [each.message for each in caplog.records if each.levelname != "INFO"]
    return [each for each in lines if "INTERPRET" not in each and "kept_memory" not in each], divergence_of(
        result, llama[1]
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("segfault", "it died of SIGSEGV"),
        pytest.param("ruin", "CUDA error", marks=pytest.mark.exhaustive),
        pytest.param("hang", "no progress for 5 s", marks=pytest.mark.exhaustive),
        pytest.param("overwrite_weights", "has overwritten the weights", marks=pytest.mark.exhaustive),
    ],
)
def test_a_kernel_that_ends_its_worker(llama, plant_in_workers, replaced, caplog, capfd, fault, reason):
    """The hang burns CPU time, which must not count as progress."""
    plant_in_workers(add_norm=fault)
    replaced.add("add_norm")
    [line], divergence = lines_and_divergence(llama, caplog, stall_timeout=5 if fault == "hang" else None)
    assert line.startswith("The GPU runs without `add_norm`")
    assert (reason in line, "Traceback" in capfd.readouterr().err, divergence < 1e-8) == (True, False, True)
    status, said = jobs.run(command="doctor")
    [(path, verdict)] = gpu_verdict.stored().items()
    assert (status, reason in said, str(path) in said, verdict.machine in said) == (0, True, True, True)


@pytest.mark.exhaustive
def test_the_doctor_checks_a_model_and_outlives_its_kernels(llama, plant_in_workers, replaced):
    plant_in_workers(sample="segfault", activate="one_wrong_number")
    replaced.update(["sample", "activate"])
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items())
    status, said = jobs.run(llama[0], "--device=cuda", *flags, command="doctor")
    found = {line.split()[0]: line.split()[1] for line in said.splitlines() if line.startswith(12 * " ")}
    assert (found["sample"], found["activate"], found["attention"]) == ("replaced,", "replaced,", "passed,")
    assert (status, "tokens/s" in said) == (0, True)
