"""The ways in which programs for vLLM, old and new, use the classes."""

import asyncio
import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import transformers

from outlast import LLM, AsyncEngineArgs, EngineArgs, LLMEngine, RequestOutputKind, SamplingParams
from tests.support import collect
from tests.support.vision import IMAGE, about, noise, save_vision_model

GREEDY = SamplingParams(temperature=0, max_tokens=5)
IDS = [0, 40, 41]


def test_each_generation_of_generate(engine, llm):
    streams = [
        engine.generate({"prompt_token_ids": np.array(IDS)}, GREEDY, "new", priority=1),
        engine.generate(
            inputs={"prompt_token_ids": IDS, "multi_modal_data": None}, sampling_params=GREEDY, request_id="5"
        ),
        engine.generate(None, GREEDY, "4", IDS),
        engine.generate(prompt=None, sampling_params=GREEDY, request_id="4", prompt_token_ids=IDS, lora_request=None),
        engine.generate(engine.tokenizer.decode(IDS), GREEDY, "", tokenization_kwargs={"add_special_tokens": False}),
    ]
    results = [asyncio.run(collect(stream))[-1] for stream in streams]
    results += llm.generate(None, GREEDY, list(np.array(IDS)), False) + llm.generate(
        [{"prompt_token_ids": IDS}], [GREEDY]
    )
    assert [(result.prompt_token_ids, result.outputs) for result in results] == [(IDS, results[0].outputs)] * 7


def test_the_tokenizer_comes_with_or_without_await(engine):
    async def awaited():
        return await engine.get_tokenizer()

    plain = engine.get_tokenizer()
    copies = [copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))]
    for tokenizer in (plain, asyncio.run(awaited()), asyncio.run(engine.get_tokenizer()), *copies):
        assert isinstance(tokenizer, transformers.PreTrainedTokenizerBase)
        assert tokenizer.decode(tokenizer.encode("river")) == "<s>river"


def test_signatures_show_every_field():
    for cls in (EngineArgs, AsyncEngineArgs):
        for shown in (inspect.signature(cls).parameters, inspect.signature(cls.__init__).parameters):
            assert {"model", "disable_log_requests", "enable_log_requests", "limit_mm_per_prompt"} <= set(shown)
    for name in ("n", "best_of", "seed", "structured_outputs", "presence_penalty", "use_beam_search"):
        assert hasattr(SamplingParams, name)
        assert name in inspect.signature(SamplingParams).parameters


def test_assignment_after_construction_and_on_outputs(engine):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, best_of=None, top_k=-1)
    expected = asyncio.run(collect(engine.generate(IDS, params, "before")))[-1].outputs[0]
    params.stop_token_ids = [expected.token_ids[-1]]

    async def meddle():
        async for result in engine.generate(IDS, params, "after"):
            params.stop_token_ids.clear()  # too late to matter
            tokens, result.outputs[0].delta_text = list(result.outputs[0].token_ids), "mine"
            result.outputs[0].token_ids.clear()
            result.prompt_token_ids.clear()
        return tokens, result.outputs[0].finish_reason

    assert asyncio.run(meddle()) == (expected.token_ids[: expected.token_ids.index(expected.token_ids[-1]) + 1], "stop")


def test_the_synchronous_engine(tiny, llm, caplog):
    args = EngineArgs(
        tiny,
        tensor_parallel_size=2,
        dtype=torch.float16,
        max_num_seqs=None,
        seed=np.int64(3),
        max_logprobs=None,
        enable_log_requests=True,
    )
    with LLMEngine.from_engine_args(args) as engine:
        engine.add_request("a", "The river", GREEDY)
        engine.add_request("b", inputs="The ferry", params=GREEDY)
        engine.add_request(7, "A", SamplingParams(max_tokens=None, ignore_eos=True))
        engine.add_request("fails", "A", SamplingParams(allowed_token_ids=[1], min_tokens=1))
        with pytest.raises(ValueError, match="maximum context length"):
            engine.add_request("long", [5] * 3000, GREEDY)
        engine.abort_request(7)
        finished, errors = {}, []
        while engine.has_unfinished_requests():
            try:
                finished |= {output.request_id: output.outputs for output in engine.step() if output.finished}
            except ValueError as error:
                errors += error.__notes__
        assert engine.step() == []
    expected = llm.generate(["The river", "The ferry"], GREEDY, use_tqdm=False)
    assert finished == {"a": expected[0].outputs, "b": expected[1].outputs}
    assert errors == ["The request's id is 'fails'."]
    assert caplog.text.count("tensor_parallel_size is ignored") == caplog.text.count("'The river'") == 1


@pytest.mark.parametrize(("size", "tokens"), [((28, 28), 1), ((308, 280), 110), ((300, 290), 110)])
def test_an_image_that_the_caller_has_sized_keeps_its_size(seeing, size, tokens):
    """ms-swift sends do_resize=False with every image for Qwen. The model's own bounds are 4 and 64 tokens."""
    options = [{"do_resize": False}, {"do_resize": False, "max_pixels": 3136}, {"do_resize": True}, None]
    results = seeing.generate([about(noise(*size), mm_processor_kwargs=each) for each in options], GREEDY)
    kept, unbounded, resized, plain = (result.prompt_token_ids.count(IMAGE) for result in results)
    assert kept == unbounded == tokens != resized == plain


def test_do_resize_is_refused_by_a_model_of_one_size(tmp_path):
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": noise(30, 30)}}
    with LLM(save_vision_model(tmp_path, "llava")) as llm, pytest.raises(ValueError, match=r"takes.*do_resize"):
        llm.generate(prompt | {"mm_processor_kwargs": {"do_resize": False}})


def test_an_overlong_prompt_has_the_words_that_clients_look_for(llm):
    with pytest.raises(ValueError, match=r"maximum context length is 2048 tokens.*prompt is too long"):
        llm.generate({"prompt_token_ids": [5] * 3000})


def test_stream_is_a_plain_iterator(llm):
    params = SamplingParams(seed=1, output_kind=RequestOutputKind.DELTA)
    texts = ["", ""]
    for output in llm.stream(["A", "B"], params):
        texts[int(output.request_id)] += output.outputs[0].text
    assert texts == [result.outputs[0].text for result in llm.generate(["A", "B"], params, use_tqdm=False)]


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(["A", "B", "C"], GREEDY)
    captured = capsys.readouterr()
    assert (captured.out, "3/3" in captured.err) == ("", True)


def test_what_is_missing_is_refused_by_name(llm, engine):
    with pytest.raises(ValueError, match="lora_request must be a LoRARequest"):
        asyncio.run(collect(engine.generate("A", GREEDY, "in the order of vLLM 0.4", None, object())))
    with pytest.raises(ValueError, match="lora_request must be a LoRARequest"):
        llm.generate("A", lora_request=object())
    with pytest.raises(ValueError, match="prompt_adapter_request is not supported"):
        llm.generate("A", prompt_adapter_request=object())
    with pytest.raises(ValueError, match=r"cannot embed.*runner=.pooling"):
        llm.encode("A")
