"""A prefix that comes from disk gives the very bits that computing it gives."""

import json
import os
import shutil
import signal

import pytest
from PIL import Image

from outlast import LLM, EngineGenerateError, SamplingParams
from outlast.common.disk_cache import drop_blocks
from outlast.frontend.request import Prompt
from tests.disk_cache.programs import PARAMS, count, files, flip, prompt, run
from tests.models import layer_kinds, qwen4
from tests.models.test_families import save
from tests.models.test_identity import overwrite
from tests.speculation.test_prediction import save_with_predictor
from tests.support import wait_until
from tests.support.adapters import save_adapter
from tests.support.checkpoints import BLOCK_BYTES

pytestmark = pytest.mark.slow

SMALL_POOL = {"kv_cache_memory_bytes": 21 * BLOCK_BYTES}  # one prompt evicts another
KINDS = {
    "states and MTP": (lambda folder: save_with_predictor(folder, "qwen3_5_text"), {}),
    "windows in int8": (lambda folder: save(folder, "gemma2"), {"kv_cache_dtype": "int8"}),
    "latents and MTP": (lambda folder: save_with_predictor(folder, "glm4_moe_lite"), {}),
    "sparse": (lambda folder: qwen4.save(folder, "qwen4_exp_text"), {}),
    "Mamba-2": (lambda folder: layer_kinds.save(folder, "nemotron_h"), {}),
    "convolutions in int4": (lambda folder: layer_kinds.save(folder, "lfm2"), {"quantization": "int4"}),
    "shared layers": (lambda folder: save(folder, "gemma4_text"), {}),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.exhaustive] * (at > 1)) for at, kind in enumerate(KINDS)]
)
def test_a_restart_finds_prompts_and_answers(tmp_path, kind):
    make, args = KINDS[kind]
    model, args = make(tmp_path / "model"), args | {"state_dir": tmp_path / "state", "max_model_len": 1024}
    long = SamplingParams(temperature=0, max_tokens=300, ignore_eos=True)
    uncached = SamplingParams(seed=1, temperature=0.8, max_tokens=12, logprobs=3, ignore_eos=True)
    uncached.skip_reading_prefix_cache = True
    with LLM(model, **args) as llm:
        expected, _ = run(llm, prompt(1))
        turn = prompt(2, 40) + list(run(llm, prompt(2, 40), long)[0][0].token_ids) + prompt(3, 20)
        next_turn, _ = run(llm, turn, uncached)
    with LLM(model, **args, num_threads=1, max_num_batched_tokens=64) as llm:
        assert run(llm, prompt(1)) == (expected, 288)
        answer, cached = run(llm, turn)
        assert answer == next_turn
        assert 256 <= cached <= 336


def test_blocks_reach_the_disk_while_the_engine_idles_and_outlive_the_memory(tiny, llm, tmp_path):
    with LLM(tiny, state_dir=tmp_path, **SMALL_POOL) as cached:
        for seed in (1, 2):
            assert run(cached, prompt(seed)) == (run(llm, prompt(seed))[0], 0)
            wait_until(lambda seed=seed: count(tmp_path, "blocks") == 19 * seed)
        os.kill(cached.stats().worker_pid, signal.SIGKILL)
        several = SamplingParams(n=3, seed=5, max_tokens=3, logprobs=1)
        assert run(cached, prompt(1), several) == (run(llm, prompt(1), several)[0], 288)
        assert run(cached, prompt(2)[:100] + prompt(3, 9)) == (run(llm, prompt(2)[:100] + prompt(3, 9))[0], 96)


def test_damage_costs_only_the_blocks_from_there_on_and_is_repaired(tiny, llm, tmp_path):
    def swap(path, other):
        data = path.read_bytes()
        shutil.copyfile(other, path)
        other.write_bytes(data)

    damages = [
        lambda blocks: flip(blocks[5], BLOCK_BYTES),
        lambda blocks: flip(blocks[5], 0),
        lambda blocks: os.truncate(blocks[5], BLOCK_BYTES // 2),
        lambda blocks: os.truncate(blocks[5], 0),
        lambda blocks: swap(blocks[5], blocks[9]),
        lambda blocks: blocks[5].unlink(),
        lambda blocks: [flip(path, 100) for path in blocks[5:]],
    ]
    prompts = list(map(prompt, range(len(damages))))
    expected = [run(llm, each)[0] for each in prompts]
    with LLM(tiny, state_dir=tmp_path) as cached:
        for number, each in enumerate(prompts):
            submit(cached, each, owner=str(number))
    with LLM(tiny, state_dir=tmp_path) as cached:
        disk = cached._engine.settings.worker.disk_cache
        for number, damage in enumerate(damages):
            damage(
                [path for path in files(tmp_path, "blocks") if str(path.parent) == disk.group("blocks", str(number))]
            )
        assert [run(cached, each) for each in prompts] == [(answer, 80) for answer in expected]
        assert not any(cached.stats().restarts.values())
    with LLM(tiny, state_dir=tmp_path) as cached:
        assert [run(cached, each) for each in prompts[1:]] == [(answer, 288) for answer in expected[1:]]
        shutil.rmtree(tmp_path / "caches", ignore_errors=True)
        assert run(cached, prompts[0]) == (expected[0], 0)
    assert count(tmp_path, "blocks") >= 19


def submit(llm, token_ids, owner):
    stream = llm._engine.submit(llm._engine.processor.prepare(Prompt(token_ids=token_ids, cache_owner=owner), PARAMS))
    wait_until(lambda: stream.request.done)


def test_what_is_private_deleted_or_reset_does_not_come_back(tiny, tmp_path):
    with LLM(tiny, state_dir=tmp_path) as llm:
        submit(llm, prompt(1), owner=None)
        submit(llm, prompt(2), owner="kept")
        wait_until(lambda: count(tmp_path, "blocks") == 19)
        submit(llm, prompt(2)[:160] + prompt(3), owner="deleted")
        wait_until(lambda: count(tmp_path, "blocks") == 19 + 19)
        drop_blocks(llm._engine.settings.state_folder, "deleted")
    assert count(tmp_path, "blocks") == 19
    with LLM(tiny, state_dir=tmp_path) as llm:
        assert [run(llm, each)[1] for each in (prompt(1), prompt(2)[:160] + prompt(3))] == [0, 160]
        assert llm.reset_prefix_cache()
    del llm
    with LLM(tiny, state_dir=tmp_path) as llm:
        assert run(llm, prompt(2))[1] == 0


def test_a_small_limit_keeps_the_weights_and_the_start_of_the_last_prompt(tiny, tmp_path):
    args = {"state_dir": tmp_path, "disk_cache_bytes": 3 << 20}
    with LLM(tiny, **args) as llm:
        expected, _ = run(llm, prompt(1, 2000))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 3 << 20
    assert count(tmp_path, "weights") == 1
    with LLM(tiny, **args) as llm:
        answer, cached = run(llm, prompt(1, 2000))
    assert answer == expected
    assert 500 < cached < 1500


def test_nothing_hits_after_one_tensor_is_trained_in_place(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    with LLM(model, state_dir=tmp_path) as llm:
        before, _ = run(llm, prompt(1))
    assert count(tmp_path, "weights") == 1
    overwrite(model / "model.safetensors")
    with LLM(model, state_dir=tmp_path) as llm:
        after, cached = run(llm, prompt(1))
    assert (after != before, cached) == (True, 0)
    with LLM(shutil.copytree(tiny, tmp_path / "copy"), state_dir=tmp_path) as llm:  # content decides, and no path
        assert run(llm, prompt(1)) == (before, 288)


@pytest.mark.exhaustive
def test_other_arithmetic_and_other_adapters_do_not_hit(tiny, reference, tmp_path):
    others = [{}, {"quantization": "int8"}, {"kv_cache_dtype": "int8"}, {"instruction_set": "portable"}]
    for args in [*others, {"rope_theta": 5.0}, {"load_format": "dummy"}]:
        with LLM(tiny, state_dir=tmp_path, **args) as llm:
            assert run(llm, prompt(1))[1] == 0
    for seed, cached in ((0, 0), (0, 288), (1, 0)):
        adapter, _ = save_adapter(tmp_path / "adapter", reference, seed)
        if cached:
            shutil.copytree(tmp_path / "first", tmp_path / "adapter", dirs_exist_ok=True)
        shutil.copytree(tmp_path / "adapter", tmp_path / "first", dirs_exist_ok=True)
        with LLM(tiny, state_dir=tmp_path, enable_lora=True) as llm:
            assert run(llm, prompt(1), lora_request=adapter)[1] == cached


@pytest.mark.exhaustive
def test_an_image_hits_only_with_the_same_pixels_and_normalization(tiny_qwen_vl, tmp_path):
    model = shutil.copytree(tiny_qwen_vl, tmp_path / "model")

    def ask(*colours):
        with LLM(model, state_dir=tmp_path) as llm:
            for colour in colours:
                image = {"type": "image_pil", "image_pil": Image.new("RGB", (200, 200), colour)}
                chat = [{"role": "user", "content": [image, {"type": "text", "text": "What is it? " * 20}]}]
                [output] = llm.chat(chat, PARAMS, use_tqdm=False)
                yield output.outputs, output.num_cached_tokens

    [(red, _)] = ask("red")
    (again, cached), (_, of_blue) = ask("red", "blue")
    assert (again, cached > 64, of_blue) == (red, True, 0)
    for path in model.glob("*processor_config.json"):
        config = json.loads(path.read_text())
        config.get("image_processor", config)["image_mean"] = [0.1, 0.2, 0.3]
        path.write_text(json.dumps(config))
    [(darker, cached)] = ask("red")
    assert (darker != red, cached) == (True, 0)


@pytest.mark.exhaustive
def test_blocks_that_gave_nan_leave_the_disk(tiny, llm, tmp_path, faults):
    with LLM(tiny, state_dir=tmp_path, max_num_batched_tokens=64) as cached:
        run(cached, prompt(1)[:100])
        wait_until(lambda: count(tmp_path, "blocks") == 6)
        faults.add("nan", position=200)
        with pytest.raises(EngineGenerateError):
            run(cached, prompt(1))
        assert run(cached, prompt(1)) == (run(llm, prompt(1))[0], 0)
