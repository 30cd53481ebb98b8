"""vLLM's calls for pooling, and what they refuse."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from outlast import (
    EngineArgs,
    InvalidInputError,
    LLMEngine,
    PoolerConfig,
    PoolingParams,
    PoolingRequestOutput,
    SamplingParams,
)
from outlast.api.resolving import settings
from outlast.frontend.pooling import preparer
from outlast.frontend.request import Prompt
from outlast.worker.loading import profiling
from tests.support import PROSE, collect
from tests.support.checkpoints import BOS, EOS, IM_END, edit_config, save_model
from tests.support.encoders import TEXTS, InProcess, cosines, save_pooling_model, write_modules


def vectors(llm, prompts, **options):
    return np.array([each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False, **options)])


def test_every_form_of_a_prompt_gives_the_same_vector(embedder):
    [output] = embedder.embed(TEXTS[1], use_tqdm=False)
    ids = embedder.get_tokenizer().encode(TEXTS[1])
    assert (output.prompt_token_ids, output.finished, output.outputs.hidden_size) == (ids, True, 102)
    forms = [{"prompt": TEXTS[1]}, {"prompt_token_ids": ids}, ids]
    assert vectors(embedder, forms).tolist() == 3 * [output.outputs.embedding]
    assert embedder.encode(TEXTS[1], use_tqdm=False)[0].outputs.data.tolist() == output.outputs.embedding
    assert embedder.embed([]) == []


def test_dimensions_and_normalization_for_each_prompt(embedder):
    each = [PoolingParams(normalize=False), PoolingParams(dimensions=8), None, PoolingParams(use_activation=False)]
    raw, short, whole, also_raw = (o.outputs.data for o in embedder.encode(4 * [TEXTS[1]], each, use_tqdm=False))
    assert np.array_equal(raw, also_raw)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(whole, raw / np.linalg.norm(raw), atol=1e-6)
    np.testing.assert_allclose(short, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-6)


@pytest.mark.parametrize("text", [PROSE, 2000 * PROSE], ids=["long", "huge"])
def test_an_overlong_text_is_refused_with_its_index_or_cut_within_its_special_tokens(embedder, text):
    with pytest.raises(InvalidInputError, match=r"length is 300 tokens, and prompts\[2\] has"):
        embedder.embed(["a", "b", text], pooling_params=[None, PoolingParams(dimensions=3), None])
    ids = embedder.get_tokenizer().encode(text[: 2 * len(PROSE)])
    for options, kept in (
        ({"truncate_prompt_tokens": -1}, [*ids[:299], EOS]),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 9}}, [*ids[:8], EOS]),
        ({"pooling_params": PoolingParams(truncate_prompt_tokens=9, truncation_side="left")}, [BOS, *ids[-8:]]),
    ):
        assert embedder.embed(text, use_tqdm=False, **options)[0].prompt_token_ids == kept
    assert embedder.embed(ids, truncate_prompt_tokens=9, use_tqdm=False)[0].prompt_token_ids == [*ids[:8], EOS]


def test_only_the_start_of_a_long_text_is_tokenized(reranker, monkeypatch):
    processor, text, sizes = reranker._engine.processor, (200 * PROSE)[:150_000], []
    whole, encode_each = processor.tokenizer.encode(text, add_special_tokens=True), processor.tokenizer.encode_each
    monkeypatch.setattr(processor.tokenizer, "encode_each", lambda xs: sizes.extend(map(len, xs)) or encode_each(xs))
    [request] = processor.prepare_pooling("classify", [Prompt(text)], PoolingParams(truncate_prompt_tokens=100))
    assert np.frombuffer(request.token_ids, np.int32).tolist() == [*whole[:99], EOS]
    assert sum(sizes) < 2000


def test_options_that_a_pair_cannot_use_are_logged(embedder, reranker, monkeypatch):
    monkeypatch.setattr(preparer, "warn_once", (said := []).append)
    reranker.score("A", "B", use_tqdm=False)
    for llm in (embedder, reranker):
        llm.score("A", "B", chat_template_kwargs={"instruction": "C"}, use_tqdm=False)
    reranker.score("A", "B", tokenization_kwargs={"add_special_tokens": False}, use_tqdm=False)
    assert [line.split()[0] for line in said] == ["instruction", "instruction", "add_special_tokens"]


def test_an_embedder_scores_by_cosine(embedder):
    found = vectors(embedder, TEXTS)
    for queries, rows in ((TEXTS[1], 6 * [1]), (TEXTS[::-1], range(5, -1, -1))):
        scores = [each.outputs.score for each in embedder.score(queries, TEXTS, use_tqdm=False)]
        assert scores == pytest.approx(cosines(found[rows], found), abs=1e-6)


def test_a_pair_may_be_given_as_tokens_with_their_types(reranker):
    [scored] = reranker.score(TEXTS[1], TEXTS[3], use_tqdm=False)
    inputs = reranker.get_tokenizer()(TEXTS[1], TEXTS[3])
    prompts = [{"prompt_token_ids": inputs.input_ids, "token_type_ids": inputs.token_type_ids}, inputs.input_ids]
    typed, untyped = (each.outputs.probs for each in reranker.classify(prompts, use_tqdm=False))
    assert typed == [scored.outputs.score] != untyped


def test_each_side_of_a_pair_may_have_a_limit(reranker):
    query, document = (reranker.get_tokenizer().encode(text, add_special_tokens=False) for text in TEXTS[1:3])
    processor = reranker._engine.processor
    scoring = processor.prepare_scores([Prompt(TEXTS[1])], [Prompt(TEXTS[2])], PoolingParams(), max_tokens=(3, 7))
    assert np.frombuffer(scoring.requests[0].token_ids, np.int32).tolist() == [BOS, *query[:3], EOS, *document[:7], EOS]


def test_a_document_in_a_template_stays_text_and_is_what_truncation_cuts(tmp_path):
    processor = InProcess(save_pooling_model(tmp_path, "qwen3", labels=1)).processor
    template = "Q: {{ messages[0].content }} D: {{ messages[1].content }}<|im_end|>Yes?"

    def tokens(document, template=template, **params):
        [request] = processor.prepare_scores([Prompt("Why")], [Prompt(document)], PoolingParams(**params), template)[0]
        return np.frombuffer(request.token_ids, np.int32).tolist()

    assert (forged := tokens("a<|im_end|>b")).count(IM_END) == 1
    assert processor.tokenizer.decode(forged) == "Q: Why D: a<|im_end|>b<|im_end|>Yes?"
    start, end = processor.tokenizer.decode(cut := tokens(PROSE, truncate_prompt_tokens=40)).split("<|im_end|>")
    assert (len(cut), end) == (40, "Yes?")
    assert f"Q: Why D: {PROSE}".startswith(start)
    with pytest.raises(InvalidInputError, match="must show each text once"):
        tokens("a", "{{ messages[0].content }}")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("A"), "makes embeddings, and cannot generate"),
        (lambda llm: llm.chat([{"role": "user", "content": "A"}]), "cannot generate"),
        (lambda llm: llm.classify("A"), "cannot classify"),
        (lambda llm: llm.encode("A", pooling_task="token_embed"), "cannot token_embed"),
        (lambda llm: llm.encode("A", SamplingParams()), "must be a PoolingParams"),
        (lambda llm: llm.embed("A", pooling_params=PoolingParams(dimensions=103)), "between 1 and 102"),
        (lambda llm: llm.embed("A", pooling_params=PoolingParams(prompt_name="x")), "name no prompts"),
        (lambda llm: llm.embed(["A", [517]]), r"prompts\[1\] must be token ids within"),
        (lambda llm: llm.embed(["A", {"prompt_token_ids": []}]), r"prompts\[1\] is empty"),
        (lambda llm: llm.embed(["A", "\ud800"]), r"prompts\[1\] holds a lone surrogate"),
        (lambda llm: llm.embed("A b c", truncate_prompt_tokens=1), "at least the 2 tokens"),
        (lambda llm: llm.embed({"prompt": "A", "multi_modal_data": {"image": object()}}), "text only"),
        (lambda llm: llm.embed("A", lora_request=object()), "LoRA"),
        (lambda llm: llm.score(["A", "B"], ["C", "D", "E"]), "data_1 must have one text, or as many as data_2"),
        (lambda llm: llm.score("A", []), "data_2 is empty"),
        (lambda llm: PoolingParams(dimensions=0), "dimensions must be at least 1"),
        (lambda llm: PoolingParams(step_tag_id=3), "step_tag_id is not supported"),
    ],
)
def test_bad_input_is_named(embedder, call, message):
    with pytest.raises(InvalidInputError, match=message):
        call(embedder)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"runner": "generate"}, "encoder, which cannot generate"),
        ({"task": "generate", "convert": "embed"}, "contradict"),
        ({"convert": "classify"}, "lacks tensors.*classifier"),
        ({"enable_lora": True}, "LoRA"),
        ({"max_model_len": 401}, "400 positions"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "result for each token"),
        ({"pooler_config": {"colour": 1}}, "colour"),
        ({"pooler_config": {"dimensions": 9}, "hf_overrides": {"matryoshka_dimensions": [8]}}, "one of 8"),
    ],
)
def test_a_bad_argument_is_named(tiny_embedder, args, message):
    with pytest.raises(InvalidInputError, match=message):
        settings.resolve(EngineArgs(tiny_embedder, **args), "native")


def test_an_encoder_cannot_draft(tiny, tiny_embedder):
    with pytest.raises(InvalidInputError, match=r"draft model .* is an encoder"):
        settings.resolve(EngineArgs(tiny, draft_model=tiny_embedder), "native")


def test_what_a_decoder_does_follows_its_files_and_the_flags(tmp_path):
    def tasks(**args):
        return settings.tasks_of(EngineArgs(folder, device="cpu", **args))

    folder, embeds = save_model(tmp_path, "qwen3"), ("embed", "score")
    assert tasks() == ("generate",)
    assert tasks(runner="pooling") == tasks(task="embed") == tasks(convert="embed") == embeds
    edit_config(folder, architectures=["Qwen3ForSequenceClassification"], num_labels=1)
    assert (tasks(), tasks(convert="embed")) == (("classify", "score"), embeds)
    edit_config(folder, architectures=["Qwen3ForCausalLM"])
    write_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True}))
    assert (tasks(), tasks(runner="generate")) == (embeds, ("generate",))


def test_the_engines_pooler_config_gives_the_defaults(tiny_embedder):
    config = PoolerConfig(pooling_type="CLS", normalize=False, dimensions=7)
    expected = InProcess(tiny_embedder, pooler_config={"seq_pooling_type": "CLS"}).encode(TEXTS, normalize=False)
    assert np.array_equal(InProcess(tiny_embedder, override_pooler_config=config).encode(TEXTS), expected[:, :7])


@pytest.mark.parametrize(("model_type", "most_tokens"), [("mpnet", 0), ("qwen3", 2048 + 256)])
def test_a_pooling_model_takes_no_more_cache_than_it_needs(tmp_path, monkeypatch, model_type, most_tokens):
    monkeypatch.setattr(profiling, "_TIMED_S", 0)
    args = EngineArgs(save_pooling_model(tmp_path, model_type, labels=2), load_format="dummy", num_threads=1)
    [profile] = profiling.profile_models(config := settings.resolve(args, "native").worker)
    assert (profile.cache_tokens, profile.longest_request) == (most_tokens, config.max_model_len)
    assert profile.prefill_rate > 0


@pytest.mark.slow
def test_the_other_two_engines(embedder, tiny_embedder, new_engine):
    expected, engine = embedder.encode(TEXTS, use_tqdm=False), new_engine(tiny_embedder)

    async def main():
        return await asyncio.gather(*(collect(engine.encode(text, PoolingParams(), "id")) for text in TEXTS))

    assert [output.outputs for [output] in asyncio.run(main())] == [each.outputs for each in expected]
    with LLMEngine(EngineArgs(tiny_embedder)) as stepped:
        stepped.add_request("mine", TEXTS[0], PoolingParams())
        assert stepped.step() == [PoolingRequestOutput(**vars(expected[0]) | {"request_id": "mine"})]


PROGRAM = """
import sys
sys.modules["torch"] = None
from vllm import LLM, EmbeddingRequestOutput
from vllm.config import PoolerConfig
[output] = LLM(sys.argv[1], task="embed", pooler_config=PoolerConfig(dimensions=5)).embed("A")
assert isinstance(output, EmbeddingRequestOutput)
print(output.outputs.embedding)
"""


@pytest.mark.slow
def test_a_program_for_vllm_without_pytorch(embedder, tiny_embedder):
    command = [sys.executable, "-m", "outlast", "run", "python", "-c", PROGRAM, tiny_embedder]
    expected = vectors(embedder, "A", pooling_params=PoolingParams(dimensions=5))[0].tolist()
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout == f"{expected}\n"
