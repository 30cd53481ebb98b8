import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from outlast import LLM, SamplingParams
from outlast.frontend.chat.template import Chat
from outlast.frontend.hub.repository import Repository
from outlast.frontend.tokenization.tokenizer import Tokenizer, _own_copy
from tests.support import PROSE, SMALL_REAL_MODEL


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """In SentencePiece's manner: a marker for the space, one put first, and a token for each byte."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    built, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    built.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    built.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    folder = tmp_path_factory.mktemp("fallback")
    PreTrainedTokenizerFast(tokenizer_object=built).save_pretrained(folder)
    return Tokenizer(folder)


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_token_bytes_spell_the_text(byte_level, byte_fallback, text):
    for tokenizer, lead in ((byte_level, ""), (byte_fallback, " ")):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, ids)) == (lead + text).encode()


def test_a_caller_cannot_reconfigure_the_engines_tokenizer(byte_level):
    before = byte_level.encode("the river " * 20, add_special_tokens=True)
    byte_level.public("the river " * 20, truncation=True, max_length=4)
    assert byte_level.encode("the river " * 20, add_special_tokens=True) == before


def test_a_callers_new_tokens_and_steps_do_not_reach_the_engines_tokenizer(tiny):
    tokenizer = Tokenizer(tiny)
    before = tokenizer.to_json()
    assert tokenizer.public.add_tokens(["riverbank"]) == 1
    tokenizer.public.add_special_tokens({"bos_token": "<new>"})
    tokenizer.public.add_bos_token = True
    tokenizer.public.backend_tokenizer.pre_tokenizer.add_prefix_space ^= True
    assert tokenizer.to_json() == before


@pytest.mark.parametrize("order", [("far", "new"), ("new", "far", "newer")])
def test_added_tokens_keep_their_ids_beside_a_vocabulary_with_a_gap(order):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "far": 9}, []))
    for token in order:
        backend.add_tokens([token])
    text = "a".join(order)
    assert _own_copy(backend).encode(text).ids == backend.encode(text).ids


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL_REAL_MODEL, "sentence-transformers/all-MiniLM-L6-v2"])
def test_the_engines_copy_is_transformers_tokenizer_without_truncation_or_padding(name):
    tokenizer = Tokenizer(Repository(name).folder())
    published = json.loads(tokenizer.public.backend_tokenizer.to_str())
    assert json.loads(tokenizer.to_json()) == published | {"truncation": None, "padding": None}


def test_content_parts_read_as_their_text(byte_level):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    prompts = [Chat(messages=[{"role": "user", "content": c}]).render(byte_level) for c in (parts, "one\ntwo")]
    assert prompts[0].text == prompts[1].text


def test_a_processors_template_wins_over_the_tokenizers(tiny, tmp_path):
    shutil.copy(f"{tiny}/tokenizer.json", tmp_path)
    config = '{"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "text alone"}'
    (tmp_path / "tokenizer_config.json").write_text(config)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "with images"}')
    assert Tokenizer(tmp_path).chat_template(None, with_tools=False) == "with images"


@pytest.mark.slow
@pytest.mark.parametrize("leading_space", [True, False])
def test_a_folder_with_only_tokenizer_model(tiny, tmp_path, leading_space):
    """Llama 2's puts a space before a text, and Yi's does not."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=leading_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<|im_end|>"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": false}')
    expected, tokenizer = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")), Tokenizer(tmp_path)
    for text in ("The ferry left at dawn.", "two  spaces,\na new line", "河 and 🙂, in bytes", PROSE):
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == expected.encode(text)
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == " " * leading_space + text
    assert expected.piece_to_id("<|im_end|>") in tokenizer.encode("Hello<|im_end|>", add_special_tokens=False)
    choices = ["The 河", " the end", "a\nb"]
    params = SamplingParams(structured_outputs={"choice": choices}, n=30, temperature=9, seed=0, max_tokens=30)
    with LLM(tiny, tokenizer=str(tmp_path)) as llm:
        assert {output.text for output in llm.generate("A", params, use_tqdm=False)[0].outputs} == set(choices)
