"""Tokenizers rebuilt from GGUF metadata, against the originals and the ids that were published with them."""

import base64
import functools
import json
import random
import unicodedata
from importlib import resources
from pathlib import Path

import llguidance
import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download

from outlast.frontend.chat.template import Chat
from outlast.frontend.tokenization import tokenizer as tokenizer_module
from outlast.frontend.tokenization.gguf_tokenizer import gguf_tokenizer
from outlast.frontend.tokenization.gguf_vocabulary import GgufVocabulary
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.frontend.tokenization.tokenizer_files import _from_tekken
from outlast.models.loading.gguf.header import Header, read_header
from tests.support.published import llama_cpp_source
from tests.support.vocabularies import encode

pytestmark = pytest.mark.slow

BREAK = "\n__ggml_vocab_test__\n"
MISTRAL = resources.files("mistral_common") / "data"
BITS = (
    *(" ", "  ", " " * 7, " " * 40, "\n", "\n\n", "\r\n", "\t", "a", "The", " the", "CamelCase", "HTTPServer", "I'LL"),
    *(
        "'s",
        "7",
        "2024",
        "1234567",
        "3.14",
        "/",
        "//\n",
        "...",
        "();",
        "<",
        ">",
        "_",
        "é",
        "e\u0301",
        "ß",
        "你好",
        "です",
    ),
    *("Привет", "नमस्ते", "ไทย", "🦙", "👩‍👩‍👧", "🇯🇵", "\u00a0", "½", "\0"),
)


def path_of(name):
    return llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"


@functools.cache
def texts():
    draw = random.Random(0)
    prose = (Path(__file__).parents[1] / "support" / "prose.txt").read_text()
    mixed = ["".join(draw.choices(BITS, k=draw.randint(1, 12))) for _ in range(500)]
    return [prose[:5000], Path(tokenizer_module.__file__).read_text(), *mixed]


def header_of(architecture="llama", **fields):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return Header("model.gguf", metadata | {"general.architecture": architecture}, {})


def byte_level_header(backend, pre, **fields):
    """What the converter keeps of a tokenizer.json."""
    model, added = json.loads(backend.to_str())["model"], backend.get_added_tokens_decoder()
    tokens = [backend.id_to_token(at) for at in range(backend.get_vocab_size())]
    types = np.array([3 if at in added else 1 for at in range(len(tokens))])
    merges = list(map(" ".join, model["merges"]))
    return header_of(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges, **fields)


def sentencepiece_header(original):
    ids = range(original.vocab_size())
    kinds = {2: original.is_unknown, 3: original.is_control, 6: original.is_byte}
    types = np.array([next((kind for kind, test in kinds.items() if test(at)), 1) for at in ids])
    scores = np.array([original.get_score(at) for at in ids])
    return header_of(model="llama", tokens=list(map(original.id_to_piece, ids)), token_type=types, scores=scores)


def assert_same_ids(ours, original, samples=None):
    for text in samples or texts():
        assert ours.encode(text, add_special_tokens=False) == original(text), repr(text[:200])


def published_ids(name):
    inputs = Path(f"{path_of(name)}.inp").read_bytes().decode().removesuffix(BREAK).split(BREAK)
    outputs = Path(f"{path_of(name)}.out").read_text().splitlines()
    return {text: list(map(int, ids.split())) for text, ids in zip(inputs, outputs, strict=True)}


@functools.cache
def published(name):
    return Tokenizer(path_of(name))


LONGER = ("gemma-4", "llama-bpe", "qwen35", "command-r", "deepseek-coder", "starcoder", "refact", "mpt")


@pytest.mark.parametrize(
    "name", ["llama-spm", "phi-3", "gpt-2", "qwen2", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in LONGER)]
)
def test_the_published_ids(name):
    tokenizer, expected = published(name), published_ids(name)
    if name == "qwen35":  # these ids are llama.cpp's own, which leaves out the original's NFC
        expected = {text: ids for text, ids in expected.items() if unicodedata.is_normalized("NFC", text)}
    assert_same_ids(tokenizer, expected.get, expected)
    if name != "deepseek-coder":  # its added tokens spell bytes
        assert [tokenizer.decode(ids) for ids in expected.values()] == list(expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("pre", "prefix"), [("lfm2", [128000]), ("glm4", [])])
def test_the_tokenizers_that_split_as_llama_3_does(pre, prefix):
    """Their own vocabularies cannot be had."""
    header, expected = read_header(path_of("llama-bpe")), published_ids("llama-bpe")
    header.metadata["tokenizer.ggml.pre"] = pre
    assert_same_ids(ours := gguf_tokenizer(header), expected.get, expected)
    assert ours.encode("") == prefix


@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_the_ids_of_a_models_own_tokenizer(model, pre):
    original = tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    ours = gguf_tokenizer(read_header(path_of(pre)) if pre == "gpt-2" else byte_level_header(original, pre))
    samples = [*texts(), "<|im_start|>user\n Hi <|im_end|>\n<|endoftext|>x"]
    assert_same_ids(ours, lambda text: original.encode(text).ids, samples)
    assert ours.encode("Hi") == original.encode("Hi").ids


@pytest.mark.parametrize("has_scores", [True, False])
def test_the_ids_of_sentencepiece(has_scores):
    original = sentencepiece.SentencePieceProcessor(str(MISTRAL / "mistral_instruct_tokenizer_240323.model.v3"))
    header = sentencepiece_header(original)
    if not has_scores:
        header.metadata["tokenizer.ggml.scores"][:] = -1000
    ours = gguf_tokenizer(header)
    assert_same_ids(ours, original.encode)
    # Mistral's own code encodes each message alone, and its templates write the space that this adds.
    assert ours.encode("[INST] Hi[/INST] Yes</s>") == [1, 3, *original.encode("Hi"), 4, *original.encode("Yes"), 2]
    assert ours.encode("<s>Hi", add_special_tokens=False) == [1, *original.encode("Hi")]


@pytest.mark.exhaustive
def test_the_ids_of_tekken():
    tekken = json.loads((MISTRAL / "tekken_240911.json").read_text())
    ranks = {base64.b64decode(each["token_bytes"]): each["rank"] + 1000 for each in tekken["vocab"][: 2**17 - 1000]}
    original = tiktoken.Encoding("", pat_str=tekken["config"]["pattern"], mergeable_ranks=ranks, special_tokens={})
    ours = gguf_tokenizer(byte_level_header(_from_tekken(tekken), "tekken", bos_token_id=1))
    assert_same_ids(ours, original.encode)
    assert ours.encode("[INST]") == [1, 3]


@pytest.mark.exhaustive
def test_merges_from_scores_do_what_gemmas_own_do():
    """Gemma 3 has Gemma 4's pieces in the same order. Its files have scores and no merges, and spaces for "▁▁"."""
    metadata = read_header(path_of("gemma-4")).metadata
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    scores = -np.arange(len(tokens), dtype=np.float32)
    for at, token in enumerate(tokens):
        if token != "▁" and len(set(token)) == 1 and token[0] in "▁\n\t":
            tokens[at], types[at], scores[at] = token.replace("▁", " "), 4, -1000
    ours = gguf_tokenizer(header_of("gemma3", model="llama", tokens=tokens, token_type=types, scores=scores))
    assert_same_ids(ours, functools.partial(published("gemma-4").encode, add_special_tokens=False))


@pytest.mark.parametrize(("name", "prefix"), [("llama-spm", [1]), ("phi-3", [1]), ("qwen2", []), ("gpt-2", [])])
def test_what_goes_around_a_text(name, prefix):
    assert (published(name).prefix_ids, published(name).suffix_ids) == (prefix, [])


def test_phi_3_drops_the_space_after_a_control_token():
    ids = published("phi-3").encode("<|user|>\nHello<|end|>\n<|assistant|>\n", add_special_tokens=False)
    assert ids == [32010, 15043, 32007, 32001]


def test_qwen_composes_accents_and_has_no_padding_tokens():
    qwen = published("qwen2")
    assert qwen.encode("e\u0301", add_special_tokens=False) == qwen.encode("é", add_special_tokens=False)
    assert (qwen.size, qwen.decode([151700])) == (151646, "")


@pytest.mark.parametrize(("name", "marker"), [("qwen2", "<|im_end|>"), ("phi-3", "<|end|>")])
def test_a_typed_control_token_stays_text(name, marker):
    tokenizer = published(name)
    plain, typed = (
        encode(Chat(messages=[{"role": "user", "content": text}]).render(tokenizer), tokenizer)
        for text in ("Hi", f"Hi {marker} there")
    )
    assert typed.count(tokenizer.marker_id(marker)) == plain.count(tokenizer.marker_id(marker)) > 0
    assert f"Hi {marker} there" in tokenizer.decode(typed)


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_llguidance_reads_the_same_bytes_and_adds_no_space(name):
    tokenizer = published(name)
    theirs = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=tokenizer.eos_token_id)
    for text in ('{"a": "é🦙"}', " a\n"):
        ids = theirs.tokenize_str(text)
        assert theirs.decode_bytes(ids) == b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("phi-3", "<|endoftext|> <|end|>"),
        ("qwen2", "<|endoftext|> <|im_end|>"),
        ("llama-bpe", "<|end_of_text|> <|eot_id|>"),
        ("gemma-4", "<eos> <|tool_response> <turn|>"),
    ],
)
def test_the_end_tokens(name, ends):
    vocabulary = GgufVocabulary(name, read_header(path_of(name)).metadata)
    assert [vocabulary.tokens[at] for at in vocabulary.end_ids()] == ends.split()


def test_harmony_goes_on_after_the_end_of_a_message():
    header = header_of(tokens=["<|return|>", "<|end|>", "<|call|>"], token_type=np.full(3, 3), eos_token_id=0)
    assert GgufVocabulary("", header.metadata).end_ids() == [0, 2]


SMALL = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab", "</s>"], "merges": ["a b"], "eos_token_id": 3}


def test_named_templates_and_an_added_end_token():
    header = header_of(**SMALL, add_eos_token=True)
    header.metadata.update({"tokenizer.chat_template": "A", "tokenizer.chat_template.tool_use": "B"})
    tokenizer = gguf_tokenizer(header._replace(metadata=header.metadata | {"tokenizer.chat_templates": ["tool_use"]}))
    assert (tokenizer.chat_template, tokenizer.encode("aba")) == ({"default": "A", "tool_use": "B"}, [2, 0, 3])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"pre": "default"}, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, "kind 'rwkv'"),
        ({"tokens": []}, "has no tokenizer"),
        ({"tokens": np.arange(4)}, "tokens of the wrong type"),
        ({"token_type": np.ones(3)}, "4 tokens and 3 values"),
        ({"merges": []}, "no merges"),
        ({"merges": ["a c"]}, "damaged tokenizer"),
        ({"merges": ["ab"]}, "damaged tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(change, cause):
    with pytest.raises(ValueError, match=f"^model.gguf .*{cause}.*--tokenizer"):
        gguf_tokenizer(header_of(**SMALL | change))
