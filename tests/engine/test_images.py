import asyncio
import json
import shutil

import numpy as np
import pytest

from outlast import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineGenerateError, SamplingParams
from outlast.common.logs import warn_once
from tests.support import answer, collect, run_all
from tests.support.checkpoints import BLOCK_BYTES
from tests.support.vision import IMAGE, QWEN_IMAGE, about, noise, saved

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=2)
PHOTO, OTHER = noise(200, 150), noise(200, 150, seed=1)


@pytest.fixture(scope="module")
def seeing_async(tiny_qwen_vl):
    with AsyncLLMEngine(AsyncEngineArgs(tiny_qwen_vl, limit_mm_per_prompt={"image": 3, "video": 2})) as engine:
        yield engine


def ask(llm, prompt):
    return llm.generate(prompt, GREEDY, use_tqdm=False)[0]


def test_every_form_of_a_prompt_gives_the_same_answer(seeing, tmp_path):
    expected, text = ask(seeing, about(PHOTO)), about(PHOTO)["prompt"]
    PHOTO.save(path := tmp_path / "image.png")
    forms = [
        *(
            {"prompt": text, "multi_modal_data": {"image": each, "video": []}}
            for each in (PHOTO, np.asarray(PHOTO), path)
        ),
        {"prompt_token_ids": seeing.tokenizer.encode(text), "multi_modal_data": {"image": saved(PHOTO)}},
        {"prompt_token_ids": expected.prompt_token_ids, "multi_modal_data": {"image": np.asarray(PHOTO)[None]}},
    ]
    assert [answer(ask(seeing, form)) for form in forms] == [answer(expected)] * 5
    assert (expected.prompt, expected.prompt_token_ids.count(IMAGE)) == (text, 7 * 5)


def test_the_same_text_with_another_image_never_hits(seeing):
    text = "Say what you see in it, at length and with care. " * 3
    one_pixel_off = PHOTO.resize((196, 140))
    prompts = [about(one_pixel_off.copy(), text=text), about(OTHER, text=text), about(one_pixel_off, text=text)]
    one_pixel_off.putpixel((195, 139), (1, 2, 3))
    seeing.reset_prefix_cache()
    assert [ask(seeing, prompt).num_cached_tokens for prompt in prompts] == [0, 0, 0]
    assert ask(seeing, prompts[0]).num_cached_tokens > 64


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (5000, 2)])
def test_tiny_and_thin_images_are_answered(seeing, size):
    assert len(ask(seeing, about(noise(*size))).outputs[0].token_ids) == 12


def test_spare_placeholders_earn_one_warning(seeing, caplog):
    warn_once.cache_clear()
    for prompt in ({"prompt": QWEN_IMAGE}, about(PHOTO, text=QWEN_IMAGE)):
        assert ask(seeing, prompt).prompt_token_ids[-3:] == [6, IMAGE, 7]
    assert caplog.text.count("more image placeholders than images") == 1


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (about(PHOTO) | {"prompt": "None here"}, "1 images and 0 placeholders"),
        (about(*[PHOTO] * 4), "limit_mm_per_prompt allows 3"),
        (about(PHOTO, saved(PHOTO)[:900]), "Image 2 of 2: The image is cut short"),
        ({"prompt": "A", "multi_modal_data": {"video": np.zeros((2, 9, 9, 3))}}, "'video'.* not supported"),
        ({"prompt": "A", "multi_modal_data": {"audio": (np.zeros(9), 16000)}}, "'audio'.* not supported"),
        (about(PHOTO, mm_processor_kwargs={"num_crops": 4}), "min_pixels, max_pixels, size.*num_crops"),
        (about(PHOTO, mm_processor_kwargs={"size": {"height": 9}}), "size must be .*longest_edge.*height"),
        (about(PHOTO, mm_processor_kwargs={"min_pixels": 10**10}), "min_pixels must be between"),
        (
            about(PHOTO, mm_processor_kwargs={"min_pixels": 2 * 10**6, "max_pixels": 3 * 10**6}),
            "make its images smaller",
        ),
    ],
)
def test_a_bad_request_fails_alone(seeing_async, prompt, message):
    good, bad = run_all(seeing_async, [(about(OTHER), GREEDY), (prompt, GREEDY)])
    assert good.finished
    with pytest.raises(ValueError, match=message):
        raise bad


def test_typed_placeholders_stay_text_and_bind_nothing(seeing):
    parts = [{"type": "text", "text": "Is <|image_pad|> a tag?"}, {"type": "image_pil", "image_pil": PHOTO}]
    [result] = seeing.chat([{"role": "system", "content": "<|image_pad|>"}, {"role": "user", "content": parts}], GREEDY)
    ids = result.prompt_token_ids
    assert ids[ids.index(IMAGE) - 1 :][: 35 + 2] == [6, *[IMAGE] * 35, 7]
    assert ids.count(IMAGE) == 35
    assert "user\nIs <|image_pad|> a tag?<|vision_start|>" in seeing.tokenizer.decode(ids)


def test_a_placeholder_typed_across_parts_stays_text(seeing):
    [result] = seeing.chat([{"role": "user", "content": ["<", "|image", "_pad|> <|image_", "pad|>"]}], GREEDY)
    assert IMAGE not in result.prompt_token_ids
    assert "<|image_pad|> <|image_pad|>" in result.prompt


def test_each_name_of_a_bound_on_pixels(seeing):
    names = [{"max_pixels": 3136}, {"size": {"max_pixels": 3136}}, {"size": {"longest_edge": 3136}}]
    prompts = [about(noise(200, 200), mm_processor_kwargs=each) for each in names]
    assert [ask(seeing, prompt).prompt_token_ids.count(IMAGE) for prompt in prompts] == [4] * 3


@pytest.mark.slow
def test_a_processor_name_that_transformers_has_dropped(tiny_qwen_vl, seeing, tmp_path):
    config = shutil.copytree(tiny_qwen_vl, tmp_path / "model") / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_processor_type": "Qwen2_5_VLImageProcessor"}))
    with LLM(config.parent) as llm:
        assert answer(ask(llm, about(PHOTO))) == answer(ask(seeing, about(PHOTO)))


def test_a_template_that_takes_strings_gets_placeholders(seeing):
    parts = [{"type": "image", "image": PHOTO}, {"type": "text", "text": "Hello"}]
    [result] = seeing.chat([{"role": "user", "content": parts}], GREEDY, chat_template="{{ messages[0].content }}")
    assert result.prompt == f"{QWEN_IMAGE}\nHello"


@pytest.mark.slow
def test_a_later_turn_runs_no_vision_encoder(tiny_qwen_vl, faults):
    faults.add("dawdle", at="vision", times=99)
    with LLM(tiny_qwen_vl) as llm:
        ask(llm, about(PHOTO))
        later = ask(llm, about(PHOTO.copy(), text="And its colour?"))
        assert (faults.fired, later.num_cached_tokens) == (2, 32)  # two layers, once; the hit ends inside the image


@pytest.mark.slow
def test_the_same_bits_in_a_batch_after_preemption_and_through_deaths(tiny_qwen_vl, seeing, faults, new_engine):
    params = SamplingParams(seed=1, n=2, max_tokens=40, ignore_eos=True, logprobs=2)
    jobs = [(prompt, params) for prompt in (about(PHOTO, OTHER), about(OTHER), about(noise(90, 300)), "Text")]
    expected = [answer(seeing.generate(*job)[0]) for job in jobs]
    engine = new_engine(tiny_qwen_vl, max_num_batched_tokens=11, kv_cache_memory_bytes=12 * BLOCK_BYTES)
    faults.add("SIGKILL", at="vision")
    for position in (20, 60, 100):
        faults.add("SIGKILL", position=position)
    assert list(map(answer, run_all(engine, jobs))) == expected
    assert (engine.stats().restarts["killed"], engine.stats().preemptions > 0) == (4, True)


@pytest.mark.slow
def test_an_image_that_crashes_the_vision_encoder_fails_alone(tiny_qwen_vl, faults, new_engine):
    faults.add("segfault", at="vision", times=99)
    text, image = run_all(new_engine(tiny_qwen_vl), [("Text", GREEDY), (about(PHOTO), GREEDY)])
    assert (text.finished, type(image), faults.fired) == (True, EngineGenerateError, 2)


@pytest.mark.slow
def test_other_streams_go_on_between_vision_encoder_layers(tiny_qwen_vl, faults, new_engine):
    engine, steps_seen = new_engine(tiny_qwen_vl, max_num_batched_tokens=8), set()
    faults.add("dawdle", times=10**6)  # so that the reader sees each step
    faults.add("count", at="vision", times=99)

    async def main():
        image = None
        async for _ in engine.generate("Text", SamplingParams(max_tokens=2000, ignore_eos=True), "text"):
            image = image or asyncio.create_task(collect(engine.generate(about(PHOTO, OTHER), GREEDY, "image")))
            steps_seen.add(sum(path.stat().st_size for path in sorted(faults.folder.glob("*.fired"))[1:]))
            if image.done():
                return

    asyncio.run(main())
    assert steps_seen & {1, 3}  # between the two layers of an image
