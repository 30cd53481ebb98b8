"""Whole answers against transformers' `generate`."""

import shutil

import pytest
import torch

from outlast import LLM, BeamSearchParams, SamplingParams
from tests.support import PROSE
from tests.support.checkpoints import EOS, reference_logprobs

PROMPT = list(range(300, 320))


def ours(llm, prompt=PROMPT, **fields):
    return llm.generate([prompt], SamplingParams(**{"max_tokens": 20} | fields), use_tqdm=False)[0]


def theirs(reference, **fields):
    ids = reference.generate(torch.tensor([PROMPT]), max_new_tokens=20, pad_token_id=EOS, do_sample=False, **fields)
    return ids[:, len(PROMPT) :].tolist()


def test_greedy_with_each_processor(llm, reference):
    [plain] = theirs(reference)
    pairs = [
        ({}, {}),
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"logit_bias": {plain[0]: -3, 77: 2}}, {"sequence_bias": [[[plain[0]], -3.0], [[77], 2.0]]}),
        ({"allowed_token_ids": [9, 99, 199]}, {"prefix_allowed_tokens_fn": lambda *_: [9, 99, 199]}),
        ({"min_tokens": 4, "logit_bias": {EOS: 50}}, {"min_new_tokens": 4, "sequence_bias": [[[EOS], 50.0]]}),
    ]
    for fields, equivalent in pairs:
        assert [ours(llm, temperature=0, **fields).outputs[0].token_ids] == theirs(reference, **equivalent)


def test_bad_words_of_one_token_and_of_several(llm, reference):
    def encode(text):
        return llm.get_tokenizer().encode(text, add_special_tokens=False)

    x, q, the = encode("xq the")
    bias = {x: 22.0, q: 20.0, the: 25.0}
    sequence_bias = [[[token], value] for token, value in bias.items()]
    words = [encode(word) for word in ("the", " the", "xx", " xx")]
    got = ours(llm, temperature=0, logit_bias=bias, bad_words=["the", "xx"]).outputs[0]
    assert [got.token_ids] == theirs(reference, sequence_bias=sequence_bias, bad_words_ids=words)
    assert "x" in got.text


@pytest.mark.parametrize("fields", [{}, {"repetition_penalty": 1.0, "suppress_tokens": list(range(200))}])
def test_beam_search(llm, reference, fields):
    expected = theirs(
        reference, num_beams=4, num_return_sequences=3, eos_token_id=None, renormalize_logits=True, **fields
    )
    allowed = list(range(200, 517)) if fields else None
    got = ours(llm, use_beam_search=True, best_of=4, n=3, temperature=0, ignore_eos=True, allowed_token_ids=allowed)
    assert [output.token_ids for output in got.outputs] == expected


def test_the_beam_search_method_scores_by_the_models_logprobs(llm, reference):
    [result] = llm.beam_search([{"prompt_token_ids": PROMPT}], BeamSearchParams(beam_width=3, max_tokens=6))
    scores = [beam.cum_logprob / len(beam.logprobs) for beam in result.sequences]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    for beam in result.sequences:
        logprobs = reference_logprobs(reference, beam.tokens)
        expected = sum(logprobs[at - 1, beam.tokens[at]] for at in range(len(PROMPT), len(beam.tokens)))
        assert beam.cum_logprob == pytest.approx(float(expected), abs=0.02)


@pytest.mark.parametrize(("length_penalty", "is_short"), [(0.0, True), (3.0, False)])
def test_the_length_penalty_decides_between_stopped_and_running_beams(llm, length_penalty, is_short):
    best = ours(llm, use_beam_search=True, best_of=4, stop=list("aeiou"), length_penalty=length_penalty).outputs[0]
    assert (len(best.token_ids) < 4) == is_short
    assert not set(best.text) & set("aeiou")


def test_best_of_returns_the_likeliest_samples(llm):
    everything = ours(llm, seed=3, n=6, logprobs=0).outputs
    expected = sorted(everything, key=lambda output: -output.cumulative_logprob)[:2]
    got = ours(llm, seed=3, n=2, best_of=6).outputs
    assert [(output.index, output.token_ids) for output in got] == [
        (0, expected[0].token_ids),
        (1, expected[1].token_ids),
    ]


def test_unseeded_requests_sample_from_the_models_distribution(llm, reference):
    top = reference_logprobs(reference, PROMPT)[-1].topk(4)
    results = llm.generate([PROMPT] * 1000, SamplingParams(top_k=4, max_tokens=1), use_tqdm=False)
    sampled = [result.outputs[0].token_ids[0] for result in results]
    counts, expected = torch.tensor([sampled.count(token) for token in top.indices]), 1000 * top.values.softmax(0)
    assert ((counts - expected) ** 2 / expected).sum() < 21  # chi-squared, three degrees, p = 0.0001


def test_truncation_keeps_the_bos_and_one_end(llm):
    ids = llm.get_tokenizer().encode(PROSE * 2)
    assert ours(llm, PROSE * 2, truncate_prompt_tokens=7).prompt_token_ids == ids[:1] + ids[-6:]
    assert ours(llm, PROSE * 2, truncate_prompt_tokens=-1).prompt_token_ids == ids[:1] + ids[-2047:]
    assert ours(llm, PROSE * 1000, truncate_prompt_tokens=2000).prompt_token_ids == ids[:1] + ids[-1999:]
    assert ours(llm, PROSE * 2, truncate_prompt_tokens=7, truncation_side="right").prompt_token_ids == ids[:7]


def test_chat_has_the_prompt_ids_of_transformers(llm):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    expected = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert [result.prompt_token_ids for result in llm.chat([messages] * 2, use_tqdm=False)] == [expected] * 2


@pytest.mark.slow
def test_generation_config_gives_defaults_and_further_eos_ids(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 77], "top_k": 1, "max_new_tokens": 5}')
    with LLM(folder) as llm:
        by_default = llm.generate([PROMPT], use_tqdm=False)[0].outputs[0]
        assert by_default.token_ids == ours(llm, temperature=0, max_tokens=5).outputs[0].token_ids
        assert by_default.token_ids != ours(llm, seed=1, max_tokens=5).outputs[0].token_ids
        assert ours(llm, allowed_token_ids=[77]).outputs[0].stop_reason == 77
    with LLM(folder, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
