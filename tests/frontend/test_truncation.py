import pytest
from tokenizers import processors

from outlast import InvalidInputError
from outlast.frontend.chat.template import Chat
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.frontend.tokenization.truncation import Truncation
from tests.support import PROSE
from tests.support.checkpoints import BOS, EOS, byte_level_tokenizer
from tests.support.vocabularies import encode


@pytest.fixture(scope="module", params=["$A", "<s> $A", "<s> $A </s>"])
def tokenizer(request, tmp_path_factory):
    public, folder = byte_level_tokenizer(), tmp_path_factory.mktemp("framed")
    frame = processors.TemplateProcessing(request.param, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    public.backend_tokenizer.post_processor = frame
    public.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.mark.parametrize(("side", "kept"), [(None, [12, 13]), ("left", [12, 13]), ("right", [10, 11])])
def test_token_ids_are_sliced(side, kept):
    assert Truncation(2048, 2, side).cut([10, 11, 12, 13]) == kept


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("text", "keep"), [("A", 7), (PROSE, 3), (PROSE, -1), (PROSE * 100, 70_000)], ids=range(4))
def test_text_is_cut_as_transformers_cuts_it(tokenizer, side, text, keep):
    tokenizer.public.truncation_side, context = side, 100 if keep == -1 else 131_072
    expected = tokenizer.public.encode(text, truncation=True, max_length=context if keep == -1 else keep)
    assert Truncation(context, keep, side).encode(tokenizer, text, True) == expected


def test_a_chat_keeps_the_bos_that_its_template_wrote(tokenizer):
    prompt = Chat(messages=[{"role": "user", "content": PROSE}]).render(tokenizer)
    assert Truncation(2048, 9).encode(tokenizer, prompt.text, False) == [BOS, *encode(prompt, tokenizer)[-8:]]


@pytest.mark.parametrize("keep", [None, 200_000])
def test_megabytes_are_refused_without_being_read_whole(tokenizer, monkeypatch, keep):
    sizes, read = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **more: sizes.append(len(text)) or read(text, **more))
    with pytest.raises(InvalidInputError, match="at least"):
        Truncation(131_072, keep).encode(tokenizer, PROSE * 3000, True)
    assert max(sizes) < 50_000
    assert sum(sizes) < 500_000
