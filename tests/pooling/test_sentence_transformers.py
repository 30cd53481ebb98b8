"""The files around a model's layers, against sentence-transformers itself."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from outlast import InvalidInputError
from tests.support import converter
from tests.support.checkpoints import TEMPLATE, save_model
from tests.support.encoders import TEXTS, InProcess, save_pooling_model, write_modules

pytestmark = pytest.mark.slow

MEAN = "Pooling", {"word_embedding_dimension": 102, "pooling_mode_mean_tokens": True}


@pytest.fixture
def bert(tmp_path):
    return save_pooling_model(tmp_path / "bert", "bert")


def assert_same(folder, texts=TEXTS, ours=None, **options):
    expected = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32}).encode(texts, **options)
    model = InProcess(ours or folder, "torch", max_num_batched_tokens=50)
    np.testing.assert_allclose(model.encode(texts, truncate_prompt_tokens=-1, **options), expected, atol=2e-4)


def test_the_older_layout(bert):
    modes = {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True, "pooling_mode_mean_sqrt_len_tokens": True}
    pooling = "Pooling", {"word_embedding_dimension": 102, "pooling_mode_mean_tokens": False, **modes}
    write_modules(bert, pooling, ("Normalize", None), max_seq_length=60, do_lower_case=True)
    assert_same(bert, [*TEXTS, "", " UPPER Case </s> \n"])


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_the_newer_layout_with_every_mode_and_layer(tmp_path, model_type):
    torch.manual_seed(0)
    body = modules.Transformer(save_pooling_model(tmp_path / "body", model_type), max_seq_length=120)
    pooling = modules.Pooling(102, modules.Pooling.POOLING_MODES, include_prompt=False)
    head = [modules.Dense(6 * 102, 70), modules.LayerNorm(70), modules.Dropout(), modules.Dense(70, 33, False, None)]
    prompts = {"query": "Find this: ", "document": "A text: "}
    model = SentenceTransformer(modules=[body, pooling, *head], prompts=prompts, default_prompt_name="document")
    model.float().save(str(tmp_path / "saved"), create_model_card=False)
    assert_same(tmp_path / "saved")
    assert_same(tmp_path / "saved", prompt_name="query")


def test_embedding_gemma_with_its_dense_layers_and_from_gguf(tmp_path):
    torch.manual_seed(0)
    body = modules.Transformer(save_pooling_model(tmp_path / "body", "gemma3_text", query_pre_attn_scalar=24))
    head = [modules.Dense(102, 160, False, None), modules.Dense(160, 96, False, None), modules.Normalize()]
    SentenceTransformer(modules=[body, modules.Pooling(102), *head]).float().save(
        str(folder := tmp_path / "saved"), create_model_card=False
    )
    assert_same(folder)
    file = converter.convert(folder, tmp_path / "model.gguf", sentence_transformers_dense_modules=True)
    ours = InProcess(file, "torch", tokenizer=str(folder)).encode(TEXTS)
    np.testing.assert_allclose(ours, InProcess(folder, "torch").encode(TEXTS), atol=2e-4)
    sizes = dict.fromkeys(f"gemma-embedding.dense_{layer}_feat_{side}" for layer in (2, 3) for side in ("in", "out"))
    layers = dict.fromkeys(("dense_2.weight", "dense_3.weight"))
    converter.rewrite(file, bare := tmp_path / "bare.gguf", metadata=sizes, tensors=layers)
    with pytest.raises(InvalidInputError, match=r"bare\.gguf lacks EmbeddingGemma's dense layers.*dense-modules"):
        InProcess(bare, "torch", tokenizer=str(folder))


def test_an_embedder_whose_texts_go_through_its_chat_template(tmp_path):
    body = modules.Transformer(save_model(tmp_path / "body", "qwen3", dtype=torch.float32))
    assert body.tokenizer.chat_template == TEMPLATE
    body.tokenizer.pad_token = "</s>"
    model = SentenceTransformer(modules=[body, modules.Pooling(102, "lasttoken")], prompts={"query": "Find this."})
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_same(tmp_path / "saved", prompt_name="query")


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_a_cross_encoder(tmp_path, model_type):
    if model_type == "bert":
        folder = save_pooling_model(tmp_path / "body", "bert", labels=1)
        model = CrossEncoder(folder, max_length=61, activation_fn=torch.nn.Tanh())
    else:
        from sentence_transformers.cross_encoder.modules import LogitScore

        body = modules.Transformer(save_model(tmp_path / "body", "qwen3"), transformer_task="text-generation")
        body.tokenizer.pad_token = "</s>"
        model = CrossEncoder(modules=[body, LogitScore(40, 50)])
    model.float().save(str(tmp_path / "saved"), create_model_card=False)
    ours = InProcess(tmp_path / "saved", "torch")
    for query in (TEXTS[1], TEXTS[3], TEXTS[2]):  # shorter than half of the limit, and longer than some documents
        expected = model.predict([(query, text) for text in TEXTS])
        np.testing.assert_allclose(ours.score(query, TEXTS, truncate_prompt_tokens=-1)[:, 0], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("listed", "named"),
    [
        ([MEAN, ("LSTM", {})], "sentence_transformers.models.LSTM"),
        ([MEAN, ("Normalize", None), ("Dense", {})], "Dense module in a place"),
        ([("Normalize", None)], "Normalize module in a place"),
        ([], "no Pooling"),
        ([("Pooling", {"pooling_mode": "median"})], "pooling_mode in 1_Pooling/config.json"),
        ([MEAN, ("Dense", {"in_features": 102, "out_features": 9, "activation_function": "my.Act"})], "my.Act"),
        ([MEAN, ("Dense", {"in_features": 102, "out_features": 9, "use_residual": True})], "use_residual"),
        ([MEAN, ("Dense", {"in_features": 102, "out_features": 9})], "2_Dense, which has no model.safetensors"),
    ],
)
def test_what_cannot_be_run_rightly_is_refused_by_name(bert, listed, named):
    with pytest.raises(InvalidInputError, match=named):
        InProcess(write_modules(bert, *listed))


def test_a_module_outside_the_models_folder_is_refused(bert):
    listed = json.loads(Path(write_modules(bert, MEAN), "modules.json").read_text())
    listed[1]["path"] = "../elsewhere"
    Path(bert, "modules.json").write_text(json.dumps(listed))
    with pytest.raises(InvalidInputError, match="outside the model's own"):
        InProcess(bert)
