"""Published weights through a real engine, against sentence-transformers."""

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from outlast import LLM
from tests.support import PROSE, converter
from tests.support.encoders import TEXTS, InProcess, cosines

pytestmark = pytest.mark.slow

MINILM, MULTILINGUAL = (
    f"sentence-transformers/{name}-v2" for name in ("all-MiniLM-L6", "paraphrase-multilingual-MiniLM-L12")
)
SAMPLES = [
    *TEXTS,
    4 * PROSE,
    "",
    " Ça coûte 3,50 €,  naïve \ufb01n\n",
    "東京は日本の首都です。🙂",
    "a [SEP] b </s> #x ##y",
]
QUIET = {"use_tqdm": False, "truncate_prompt_tokens": -1}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "name",
    [MINILM, *map(exhaustive, ["sentence-transformers/all-mpnet-base-v2", MULTILINGUAL, "intfloat/e5-small-v2"])],
)
def test_an_embedder(name):
    expected = SentenceTransformer(name).encode(SAMPLES)
    with LLM(name) as llm:
        ours = np.array([each.outputs.embedding for each in llm.embed(SAMPLES, **QUIET)])
        scores = [each.outputs.score for each in llm.score(SAMPLES[1], SAMPLES, **QUIET)]
    print(name, "least cosine:", cosines(ours, expected).min())
    assert cosines(ours, expected).min() > 0.9999
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(expected, axis=1), rtol=2e-3)
    np.testing.assert_allclose(scores, cosines(expected[[1] * len(SAMPLES)], expected), atol=2e-3)


@pytest.mark.exhaustive
def test_a_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where does the river go?"
    expected = CrossEncoder(name).predict([(query, text) for text in SAMPLES])
    with LLM(name) as llm:
        ours = [each.outputs.score for each in llm.score(query, SAMPLES, **QUIET)]
    print("largest error:", abs(ours - expected).max())
    np.testing.assert_allclose(ours, expected, atol=0.03)


@pytest.mark.exhaustive
def test_a_classifier():
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["A fine film.", "Dull.", *TEXTS]
    expected = transformers.pipeline("text-classification", name, top_k=None)(texts)
    with LLM(name) as llm:
        labels, outputs = llm._engine.settings.pooling.labels, llm.classify(texts, **QUIET)
    for output, classes in zip(outputs, expected, strict=True):
        theirs = {each["label"]: each["score"] for each in classes}
        assert dict(zip(labels, output.outputs.probs, strict=True)) == pytest.approx(theirs, abs=5e-3)


def files_of(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "model.safetensors", "*.txt", "*.model"], ignore_patterns="o*/*"
    )


@pytest.mark.parametrize(("outtype", "least"), [exhaustive("F16", 0.9999), exhaustive("Q8_0", 0.998)])
def test_gguf_with_its_wordpiece_tokenizer(tmp_path, outtype, least):
    folder = files_of(MINILM)
    original = InProcess(folder, max_model_len=512)
    model = InProcess(converter.convert(folder, tmp_path / "model.gguf", outtype, real_vocabulary=True))
    assert_same_tokens(model.processor.tokenizer, original.processor.tokenizer)
    ours, expected = (each.encode(SAMPLES, truncate_prompt_tokens=-1) for each in (model, original))
    print(outtype, "least cosine:", cosines(ours, expected).min())
    assert cosines(ours, expected).min() > least


@pytest.mark.exhaustive
def test_a_unigram_tokenizer_from_gguf(tmp_path):
    """This model has XLM-R's tokenizer, which is put beside a random XLM-R."""
    config = transformers.XLMRobertaConfig(
        vocab_size=250002, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.XLMRobertaModel(config).save_pretrained(folder := tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"):
        (folder / name).symlink_to(f"{files_of(MULTILINGUAL)}/{name}")
    model = InProcess(converter.convert(folder, tmp_path / "model.gguf", real_vocabulary=True))
    assert_same_tokens(model.processor.tokenizer, InProcess(folder).processor.tokenizer)


def assert_same_tokens(ours, theirs):
    assert ours.encode_each(SAMPLES) == theirs.encode_each(SAMPLES)
    assert (ours.prefix_ids, ours.suffix_ids, ours.pair_frame) == (
        theirs.prefix_ids,
        theirs.suffix_ids,
        theirs.pair_frame,
    )
