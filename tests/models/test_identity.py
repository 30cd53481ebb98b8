"""A stream goes on with the weights that it began with, or fails and says that they changed."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch

from outlast import LLM, EngineDeadError, SamplingParams
from outlast.engine.executors import local_worker
from tests.support import wait_until
from tests.support.checkpoints import edit_config

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.fixture
def weights(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"), "model.safetensors")


def trained_further(path):
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"] *= -1
    return safetensors.torch.save(tensors, {"format": "pt"})


def rename_over(path):
    path.with_name("new").write_bytes(trained_further(path))
    path.with_name("new").rename(path)


def overwrite(path):
    """Nothing but its bytes tells that it has changed."""
    stat = path.stat()
    path.write_bytes(trained_further(path))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def rewrite_and_delete(path):
    path.write_bytes(path.read_bytes())
    shutil.rmtree(path.parent)


def tokens_through_a_death(llm, faults, change):
    fired = faults.fired
    faults.add("hang", position=10)
    outputs = llm.stream(["A"], GREEDY)
    next(outputs)
    wait_until(lambda: faults.fired > fired)
    change()
    os.kill(llm.stats().worker_pid, signal.SIGKILL)
    return list(outputs)[-1].outputs[0].token_ids


def tokens(llm):
    return llm.generate("A", GREEDY, use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("backend", "change"),
    [
        ("torch", rename_over),
        pytest.param("torch", rewrite_and_delete, marks=pytest.mark.exhaustive),
        ("native", overwrite),
    ],
)
def test_a_stream_goes_on_with_its_own_weights(weights, faults, backend, change):
    with LLM(weights.parent, backend=backend) as llm:
        expected = tokens(llm)
        assert tokens_through_a_death(llm, faults, lambda: change(weights)) == expected


def test_weights_that_were_overwritten_fail_the_stream_until_they_are_back(weights, faults):
    original = weights.read_bytes()
    with LLM(weights.parent, backend="torch") as llm:
        expected = tokens(llm)
        overwrite(weights)
        assert tokens(llm) == expected  # nothing stays mapped
        with pytest.raises(EngineDeadError, match="weights have changed since the start"):
            tokens_through_a_death(llm, faults, lambda: None)
        weights.write_bytes(original)
        wait_until(lambda: not llm._engine.error)
        assert tokens(llm) == expected


def test_running_out_of_memory_reads_no_weights_again(weights, faults):
    with LLM(weights.parent, quantization="int4") as llm:
        expected = tokens(llm)
        overwrite(weights)
        faults.add("no memory", position=10)
        assert (tokens(llm), llm.stats().restarts["out_of_memory"]) == (expected, 1)


def test_a_file_that_is_saved_during_the_first_load_fails_the_start(weights, monkeypatch):
    start = local_worker.WorkerProcess

    def save_and_start(*args):
        weights.write_bytes(trained_further(weights))
        return start(*args)

    monkeypatch.setattr(local_worker, "WorkerProcess", save_and_start)
    with pytest.raises(ValueError, match=r"model\.safetensors has changed while it was being loaded"):
        LLM(weights.parent)


FAMILY = """
from outlast.models.families.llama import Llama

class Mine(Llama):
    def activation(self):
        return {!r}
"""


def test_a_family_that_was_edited_fails_the_stream(tiny, tmp_path, faults):
    (path := tmp_path / "mine.py").write_text(FAMILY.format("silu"))
    with LLM(tiny, model_family=f"{path}:Mine") as llm, pytest.raises(EngineDeadError, match=r"family.*changed"):
        tokens_through_a_death(llm, faults, lambda: path.write_text(FAMILY.format("gelu")))


def test_the_identity_goes_by_content_config_quantization_and_kernels(tiny, weights):
    def identity(folder=weights.parent, **args):
        with LLM(folder, **args) as llm:
            return llm._engine.executor.supervisor.config.identity

    identities = [identity(), identity(quantization="int8"), identity(instruction_set="portable")]
    assert identity(tiny, num_threads=3, max_num_seqs=5) == identities[0]
    overwrite(weights)
    identities.append(identity())
    edit_config(weights.parent, rms_norm_eps=1e-3)
    assert len({*identities, identity()}) == 5
