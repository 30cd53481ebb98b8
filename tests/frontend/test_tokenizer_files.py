import json
import shutil
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from outlast.frontend.chat.template import Chat
from outlast.frontend.hub.repository import Repository
from outlast.frontend.tokenization.tokenizer import Tokenizer
from tests.support import PROSE
from tests.support.vocabularies import encode

TEKKEN = Path(mistral_common.__file__).parent / "data" / "tekken_240718.json"


@pytest.mark.slow
def test_a_folder_with_tekken_json_gives_the_ids_of_mistral_common(tmp_path):
    shutil.copy(TEKKEN, tmp_path / "tekken.json")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    alone = Tokenizer(tmp_path)
    alone.public.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    expected, text = MistralTokenizer.from_file(TEKKEN), f"{PROSE} 'The' WorldCup's 12345 河 🙂\r\n\n/x"
    turns = {"system": "Be brief.", "user": "Hello", "assistant": "Hi."}
    messages = [{"role": role, "content": content} for role, content in (*turns.items(), ("user", text))]
    for tokenizer in (alone, Tokenizer(tmp_path)):
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == expected.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
        assert (tokenizer.decode(ids), tokenizer.eos_token_id, tokenizer.size) == (f"<s>{text}", 2, 131072)
        ids = encode(Chat(messages=messages).render(tokenizer), tokenizer)
        assert ids == expected.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens


def test_code_revision_chooses_the_tokenizers_code(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    old, new = (tmp_path / "models--some--model" / "snapshots" / (digit * 40) for digit in "12")
    for folder in (old, new):
        folder.mkdir(parents=True)
        (folder / "own.py").write_text(
            f"import transformers\nclass Own(transformers.PreTrainedTokenizerFast):\n    commit = '{folder.name}'\n"
        )
    shutil.copy(f"{tiny}/tokenizer.json", new)
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (new / "tokenizer_config.json").write_text(json.dumps(config))
    origin = Repository("some/model", download_dir=str(tmp_path), trust_remote_code=True)
    for revision, expected in ((None, new), (old.name, old)):
        tokenizer = Tokenizer(new, code_revision=revision, origin=origin)
        assert tokenizer.public.commit == expected.name
