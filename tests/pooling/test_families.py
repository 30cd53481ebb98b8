"""Each family against transformers on a random checkpoint, on both backends and from GGUF."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from outlast import InvalidInputError
from outlast.worker.loading import sizing
from tests.support import converter
from tests.support.checkpoints import BLOCK_BYTES, edit_config, reference_model, save_model
from tests.support.encoders import TEXTS, InProcess, cosines, save_pooling_model, write_modules

pytestmark = pytest.mark.slow

MEAN = {"pooler_config": {"pooling_type": "MEAN", "use_activation": False}}
TEMPLATE = (
    "<|im_start|>system\n{{ instruction | default('Judge.') }}<|im_end|>\n"
    "{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n{% endfor %}<|im_start|>assistant"
)
# The original's config.json has other names than transformers' own class.
NOMIC = {
    "n_embd": 102,
    "n_head": 3,
    "n_inner": 203,
    "n_layer": 2,
    "n_positions": 8192,
    "max_trained_positions": 2048,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 1e-12,
    "rotary_emb_base": 1000,
    "type_vocab_size": 2,
    **dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "parallel_block"), False),
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "scale_attn_weights": True,
    "use_flash_attn": True,
    "fused_dropout_add_ln": True,
    "use_rms_norm": False,
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "vocab_size": 517,
}


def cases(usual, rest):
    return [*usual.split(), *(pytest.param(each, marks=pytest.mark.exhaustive) for each in rest.split())]


def saved(folder, model_type, labels=0, **overrides):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no such model")
    return save_pooling_model(folder, model_type, labels, **overrides)


def outputs_of(folder, kind, inputs):
    model, tokenizer = reference_model(folder, kind), AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(*each, return_tensors="pt"))[0][0].numpy() for each in inputs]


def means_of(folder, texts=TEXTS):
    return np.stack([states.mean(0) for states in outputs_of(folder, AutoModel, [[text] for text in texts])])


def logits_of(folder):
    return np.stack(outputs_of(folder, AutoModelForSequenceClassification, [[TEXTS[1], text] for text in TEXTS]))


@pytest.mark.parametrize(
    "model_type", cases("mpnet modernbert nomic_bert gemma3_text qwen3", "bert distilbert roberta xlm-roberta")
)
def test_embeddings(tmp_path, model_type):
    texts = [*TEXTS, "a padding token <|im_end|> takes no position in RoBERTa </s> or MPNet"]
    expected = means_of(folder := saved(tmp_path, model_type), texts)
    args = {"max_num_batched_tokens": 150, **MEAN}
    np.testing.assert_allclose(InProcess(folder, "torch", **args).encode(texts), expected, atol=2e-4)
    native = InProcess(folder, **args)
    together = native.encode(texts)
    assert cosines(together, expected).min() > 0.9999
    assert np.array_equal(together, np.concatenate([native.encode([text]) for text in texts]))
    assert np.array_equal(together, InProcess(folder, max_num_batched_tokens=37, **MEAN).encode(texts[::-1])[::-1])


@pytest.mark.parametrize(
    "model_type", cases("bert distilbert xlm-roberta modernbert qwen3", "roberta mpnet nomic_bert llama gemma2")
)
def test_classifiers(tmp_path, model_type):
    expected = logits_of(folder := saved(tmp_path, model_type, labels=1))
    for backend, error in (("torch", 2e-4), ("native", 0.03)):
        scores = InProcess(folder, backend).score(TEXTS[1], TEXTS, use_activation=False)
        np.testing.assert_allclose(scores, expected, atol=error)


@pytest.mark.parametrize(
    ("problem", "activation"),
    [(None, lambda x: x.softmax(-1)), ("multi_label_classification", torch.sigmoid), ("regression", lambda x: x)],
)
def test_a_classifiers_activation_follows_its_problem(tmp_path, problem, activation):
    folder = saved(tmp_path, "bert", labels=3, problem_type=problem)
    logits = np.stack(outputs_of(folder, AutoModelForSequenceClassification, [[text] for text in TEXTS]))
    model = InProcess(folder, "torch")
    np.testing.assert_allclose(model.encode(TEXTS), activation(torch.tensor(logits)), atol=2e-4)
    assert model.settings.tasks == ("classify",)


@pytest.mark.parametrize(("quantization", "least"), [("int8", 0.999), ("int4", 0.95)])
def test_an_encoder_is_quantized(tmp_path, quantization, least):
    folder = saved(tmp_path, "mpnet")
    assert cosines(InProcess(folder, quantization=quantization, **MEAN).encode(TEXTS), means_of(folder)).min() > least


def test_a_decoder_shares_a_prefix_only_if_it_pools_the_last_token(tmp_path):
    folder, texts = saved(tmp_path, "qwen3"), [TEXTS[2] + ending for ending in ("a", "b")]
    for mode, is_shared in (("LAST", True), ("MEAN", False), ("CLS", False)):
        model = InProcess(folder, pooler_config={"pooling_type": mode})
        first, again = model.encode(texts), model.encode(texts)
        assert np.array_equal(first, again)
        assert (model.updates[1].cached_tokens > 100) == is_shared


def test_a_corpus_does_not_fill_a_decoders_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_POOLING_PREFIX_BYTES", 20 * BLOCK_BYTES)
    model = InProcess(saved(tmp_path, "qwen3"))
    model.encode([f"{TEXTS[3]}{number}{TEXTS[3]}" for number in range(100)])
    pool = model.parts.scheduler.cache.pool
    assert pool.size - len(pool._empty) < 60 < pool.size / 2
    assert model.updates[99].cached_tokens > 16


def test_a_decoder_that_is_preempted_pools_from_the_start(tmp_path):
    folder = saved(tmp_path, "qwen3")
    model = InProcess(folder, max_num_batched_tokens=37, **MEAN)
    expected, scheduler = model.encode([TEXTS[2]]), model.parts.scheduler
    commit = scheduler.commit

    def commit_and_preempt(plan, results):
        step = commit(plan, results)
        if len(model.steps) == 2:
            scheduler._admission.preempt(scheduler.running[0])
        return step

    scheduler.commit = commit_and_preempt
    assert np.array_equal(model.encode([TEXTS[2]]), expected)
    assert any(update.preemptions for step in model.steps for update in step.updates)


def yes_probabilities(folder, prompts, yes, no):
    model, tokenizer = reference_model(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids([yes, no])
    inputs = (tokenizer(prompt, return_tensors="pt", add_special_tokens=False) for prompt in prompts)
    return np.array([model(**each).logits[0, -1, ids].softmax(0)[:1] for each in inputs])


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_language_model_scores_by_two_tokens_as_in_vllm(tmp_path, is_tied):
    folder = save_model(tmp_path, "qwen3", tie_word_embeddings=is_tied)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    model = InProcess(folder, "torch", hf_overrides=overrides, max_num_batched_tokens=37)
    start = "<|im_start|>system\nJudge.<|im_end|>\n<query>: Why?\n<document>: "
    expected = yes_probabilities(folder, [f"{start}{text}\n<|im_start|>assistant" for text in TEXTS], "y", "n")
    np.testing.assert_allclose(model.score("Why?", TEXTS, TEMPLATE), expected, atol=1e-4)
    joined = yes_probabilities(folder, [f"<s>{start}{text}" for text in TEXTS], "y", "n")
    np.testing.assert_allclose(model.score(start, TEXTS), joined, atol=1e-4)
    with pytest.raises(InvalidInputError, match="classifier_from_token must be tokens of the model"):
        InProcess(folder, hf_overrides=overrides | {"classifier_from_token": ["n", "no such token"]})


@pytest.mark.parametrize(
    ("model_type", "entries"),
    [
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_decoder": True}),
        ("nomic_bert", {"prenorm": True}),
        ("nomic_bert", {"rotary_emb_interleaved": True}),
        ("nomic_bert", {"rotary_emb_fraction": 0.5}),
    ],
)
def test_a_key_that_would_change_the_vectors_is_refused_by_name(tmp_path, model_type, entries):
    edit_config(folder := saved(tmp_path, model_type), **entries)
    with pytest.raises(InvalidInputError, match=next(iter(entries))):
        InProcess(folder)


def test_nomics_own_config(tmp_path):
    expected = means_of(folder := saved(tmp_path, "nomic_bert"))
    Path(folder, "config.json").write_text(json.dumps(NOMIC))
    np.testing.assert_allclose(InProcess(folder, "torch", **MEAN).encode(TEXTS), expected, atol=2e-4)


@pytest.mark.parametrize("model_type", cases("nomic_bert", "bert distilbert roberta modernbert qwen3"))
def test_embeddings_from_gguf(tmp_path, model_type):
    expected = means_of(folder := saved(tmp_path / "model", model_type))
    write_modules(folder, ("Pooling", {"pooling_mode_mean_tokens": True}))
    if model_type == "nomic_bert":
        edit_config(folder, **NOMIC)
    model = InProcess(convert(folder, tmp_path), "torch", tokenizer=folder)
    np.testing.assert_allclose(model.encode(TEXTS, normalize=False), expected, atol=2e-4)


@pytest.mark.parametrize("model_type", cases("modernbert", "distilbert xlm-roberta"))
def test_classifiers_from_gguf(tmp_path, model_type):
    expected = logits_of(folder := saved(tmp_path / "model", model_type, labels=1))
    model = InProcess(convert(folder, tmp_path), "torch", tokenizer=folder)
    np.testing.assert_allclose(model.score(TEXTS[1], TEXTS, use_activation=False), expected, atol=2e-4)


def test_a_classifier_that_the_converter_has_cut_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="dropped a layer of its classifier"):
        InProcess(convert(saved(tmp_path / "model", "bert", labels=1), tmp_path))


@pytest.mark.exhaustive
def test_qwens_reranker_from_gguf_brings_its_template(tmp_path):
    folder = save_model(tmp_path / "qwen3-reranker", "qwen3", vocab_size=519, tie_word_embeddings=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([word for word in ("yes", "no") if word not in tokenizer.get_vocab()])
    tokenizer.save_pretrained(folder)
    model = InProcess(convert(folder, tmp_path), "torch")
    template = model.processor.tokenizer.public.chat_template["rerank"]
    prompts = [template.format(query="Why?", document=text) for text in TEXTS]
    np.testing.assert_allclose(model.score("Why?", TEXTS), yes_probabilities(folder, prompts, "yes", "no"), atol=1e-4)


def convert(folder, scratch):
    return converter.convert(folder, scratch / "model.gguf")
