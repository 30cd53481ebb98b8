"""This path in real processes, over HTTP."""

import re

import openai
import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.launch import launch
from tests.fallback.own_code import importers, save_with_own_code
from tests.fallback.tiny import needs_transformers_5, reference_of, tiny_config
from tests.support import PROSE, SMALL_REAL_MODEL, jobs

pytestmark = [pytest.mark.slow, needs_transformers_5]


@pytest.mark.linux
def test_a_stream_survives_a_kill_and_the_loss_of_its_files(tmp_path):
    folder = save_with_own_code(tmp_path / "model")
    flags = "--served-model-name=own", "--trust-remote-code", "--num-threads=1", "--enable-prompt-tokens-details"
    with launch(folder, *flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        asked = {
            "model": "own",
            "prompt": PROSE[:200],
            "max_tokens": 400,
            "seed": 1,
            "extra_body": {"ignore_eos": True},
        }
        undisturbed = client.completions.create(**asked).choices[0].text
        constrained = client.completions.create(**asked | {"extra_body": {"structured_outputs": {"regex": "[a-c]{5}"}}})
        assert re.fullmatch("[a-c]{5}", constrained.choices[0].text)
        assert constrained.usage.prompt_tokens_details.cached_tokens > 0

        for path in (*folder.glob("*.py"), folder / "config.json", folder / "model.safetensors"):
            path.unlink()
        stream, first = client.completions.create(**asked, stream=True), server.worker()
        text = next(stream).choices[0].text
        first.kill()
        assert text + "".join(chunk.choices[0].text for chunk in stream) == undisturbed
        assert server.worker().pid in importers(folder) - {first.pid}
        assert not any("libtorch" in region.path for region in server.process.memory_maps())


@pytest.mark.exhaustive
def test_real_weights_answer_as_in_transformers():
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    with launch(SMALL_REAL_MODEL, "--model-impl=transformers", "--num-threads=1") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        reply = client.chat.completions.create(
            model=SMALL_REAL_MODEL, messages=messages, max_tokens=24, temperature=0, logprobs=True
        ).choices[0]
    tokenizer, model = AutoTokenizer.from_pretrained(SMALL_REAL_MODEL), reference_of(SMALL_REAL_MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    assert reply.message.content == tokenizer.decode(expected.sequences[0, -24:])
    logprobs = torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist()
    assert [each.logprob for each in reply.logprobs.content] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.exhaustive
def test_the_doctor_sizes_a_model_without_its_weights(tmp_path):
    tiny_config("gpt_neox", hidden_size=1024, intermediate_size=4096).save_pretrained(tmp_path)
    status, said = jobs.run(tmp_path, command="doctor")
    assert status == 0
    assert "0.19 GiB for 51 million parameters" in said
    assert "yes, with requests of up to 256 tokens" in said
