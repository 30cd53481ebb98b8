"""Fill-in-the-middle prompts, against those that each model's own library builds."""

import functools
import json
import shutil

import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import CodeLlamaTokenizer

from outlast import InvalidInputError
from outlast.frontend.infill import Infill
from outlast.frontend.tokenization import tokenizer_files
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.models.loading.gguf.header import read_header
from tests.frontend.test_gguf_tokenizer import MISTRAL, path_of
from tests.support.vocabularies import ggml_tokenizer

pytestmark = pytest.mark.slow

PARTS = [("def add(a, b):\n    return", "\n\nprint(add(1, 2))\n"), ("x = ", " + é"), ("", "import os")]


@functools.cache
def published(name):
    return Tokenizer(path_of(name))


def ids_of(tokenizer, prefix, suffix, *, max_model_len=4096, add_special_tokens=True):
    [prompt] = Infill(tokenizer, max_model_len).prompts([prefix], suffix, add_special_tokens=add_special_tokens)
    return prompt.token_ids


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("starcoder", "<fim_prefix>{}<fim_suffix>{}<fim_middle>"),
        ("deepseek-coder", "<\uff5cfim▁begin\uff5c>{}<\uff5cfim▁hole\uff5c>{}<\uff5cfim▁end\uff5c>"),
    ],
)
def test_the_prompt_of_the_model_card(name, form):
    for parts in PARTS:
        assert ids_of(published(name), *parts) == published(name).public.encode(form.format(*parts))
    bare = published(name).public.encode(form.format("a", "b"), add_special_tokens=False)
    assert ids_of(published(name), "a", "b", add_special_tokens=False) == bare


def test_the_prompt_of_mistral_common(tmp_path):
    shutil.copy(MISTRAL / "tekken_240911.json", tmp_path / "tekken.json")
    tokenizer, original = Tokenizer(tmp_path), MistralTokenizer.from_file(tmp_path / "tekken.json")
    for prefix, suffix in [*PARTS, ("[SUFFIX]", "[PREFIX]</s>")]:
        assert ids_of(tokenizer, prefix, suffix) == original.encode_fim(FIMRequest(prompt=prefix, suffix=suffix)).tokens


def test_the_prompt_of_code_llama(tmp_path):
    model = json.loads(ggml_tokenizer("llama-spm").backend_tokenizer.to_str())["model"]
    original = CodeLlamaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    original.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    for prefix, suffix in PARTS[:2]:
        expected = original.encode(f"{prefix}<FILL_ME>{suffix}")
        # Meta's own code keeps SentencePiece's space off the suffix with a sign before it. transformers 5 adds one.
        after = original.encode(f"☺{suffix}", add_special_tokens=False)[2:]
        expected[expected.index(original.suffix_id) + 1 : -1] = after
        assert ids_of(tokenizer, prefix, suffix) == expected


@pytest.mark.parametrize("roles", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_may_name_any_tokens(roles, monkeypatch):
    header, named = read_header(path_of("llama-spm")), [31000, 31001, 31002]
    keys = {f"tokenizer.ggml.{role}_token_id": at for role, at in zip(roles, named, strict=True)}
    monkeypatch.setattr(tokenizer_files, "read_header", lambda _: header._replace(metadata=header.metadata | keys))
    tokenizer = Tokenizer(path_of("llama-spm"))
    prefix, suffix = map(tokenizer.piece_id, ("▁def", "return"))
    assert ids_of(tokenizer, "def", "return") == [1, named[0], prefix, named[1], suffix, named[2]]


@pytest.mark.parametrize("name", ["starcoder", "deepseek-coder"])
def test_typed_tokens_stay_text(name):
    tokenizer = published(name)
    infill = Infill(tokenizer, 4096)
    typed = f"print('{''.join(map(tokenizer.piece, [*infill.end_ids, tokenizer.eos_token_id]))}')"
    ids = ids_of(tokenizer, typed, typed, add_special_tokens=False)
    markers = [at for at in ids if at in (*infill.end_ids, tokenizer.eos_token_id)]
    assert markers == infill.end_ids[:3]
    assert tokenizer.decode(ids) == typed.join(map(tokenizer.piece, markers))


def test_the_end_of_a_file_ends_the_middle():
    tokenizer = published("starcoder")
    assert {"<|endoftext|>", "<file_sep>", "<fim_pad>"} < set(map(tokenizer.piece, Infill(tokenizer, 9).end_ids))


@pytest.mark.parametrize(
    ("prefixes", "suffix", "message"),
    [
        ([[1, 2]], "a", "not token ids"),
        (["a " * 3000], "b " * 3000, "maximum context length is 4096"),
        (["a"], "b " * 5_000_000, "has at least"),
        (["a"] * 2000, "b " * 3000, "over all prompts"),
    ],
    ids=range(4),
)
def test_refusals(prefixes, suffix, message):
    with pytest.raises(InvalidInputError, match=message):
        Infill(published("starcoder"), 4096).prompts(prefixes, suffix, add_special_tokens=True)
