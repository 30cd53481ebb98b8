"""Loads the files in a folder, or a GGUF file, as one of transformers' fast tokenizers."""

import base64
import contextlib
import importlib
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

from outlast.common.errors import InvalidInputError
from outlast.frontend.hub.repository import Repository
from outlast.frontend.tokenization.gguf_tokenizer import gguf_tokenizer
from outlast.frontend.tokenization.transformers_import import import_transformers
from outlast.models.config import read_json
from outlast.models.loading.gguf.header import read_header
from outlast.models.loading.tensor_files import refuse_lfs_pointer

MISSING = "is tokenizer.json or tokenizer.model missing?"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def _byte_level_alphabet() -> dict[int, str]:
    """Byte-level BPE writes a printable byte as itself and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(0x100 + at) for at, byte in enumerate(others)}


BYTE_ALPHABET = _byte_level_alphabet()


def load_tokenizer(folder: Path, trust_remote_code: bool, code_revision: str | None, origin: Repository | None) -> Any:
    if folder.is_file():
        return gguf_tokenizer(read_header(folder))
    auto = import_transformers().AutoTokenizer
    try:
        config = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
        kind = _class_at(code_revision, config, origin or Repository(str(folder))) if trust_remote_code else None
        if not kind and (folder / "tekken.json").exists():
            tokenizer = _mistral_tokenizer(folder, config)
        else:
            tokenizer = (kind or auto).from_pretrained(
                str(folder), trust_remote_code=trust_remote_code, **_sentencepiece_options(folder, config)
            )
        if not tokenizer.is_fast:
            raise ValueError(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    except Exception as error:  # transformers, tokenizers and json raise different exceptions
        for path in (*folder.glob("tokenizer.*"), *folder.glob("tekken.json")):
            refuse_lfs_pointer(path, path.read_bytes()[:100])
        why = error if any((folder / name).exists() for name in _VOCABULARIES) else MISSING
        raise InvalidInputError(f"The tokenizer in {folder} cannot be loaded: {why}", "tokenizer") from error
    # chat_template.json belongs to a vision model's processor. The tokenizer's template may not handle images.
    if (folder / "chat_template.json").exists() and not (folder / "chat_template.jinja").exists():
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _class_at(code_revision: str | None, config: dict[str, Any], origin: Repository) -> Any:
    """Loads a custom tokenizer class at `code_revision`. AutoTokenizer would use the code in the folder instead."""
    names = config.get("auto_map")
    names = names.get("AutoTokenizer") if isinstance(names, dict) else names
    if not (code_revision and names):
        return None
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    slow, fast = names
    return get_class_from_dynamic_module(
        fast or slow, origin.name, code_revision=code_revision, cache_dir=origin.download_dir, token=origin.token
    )


def _sentencepiece_options(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Sets add_prefix_space from a lone tokenizer.model, as transformers would add a space even where Yi's does not."""
    model = folder / "tokenizer.model"
    if (folder / "tokenizer.json").exists() or not model.exists() or config.get("add_prefix_space") is not None:
        return {}
    pieces = importlib.import_module("sentencepiece").SentencePieceProcessor(str(model)).encode("a", out_type=str)
    return {"add_prefix_space": pieces[0].startswith("▁")}


def _mistral_tokenizer(folder: Path, config: dict[str, Any]) -> Any:
    """Loads a Mistral tokenizer. AutoTokenizer's wraps mistral_common, which takes no template or control tokens."""
    from transformers import PreTrainedTokenizerFast

    fast: Any = PreTrainedTokenizerFast
    if (folder / "tokenizer.json").exists():
        tokenizer = fast.from_pretrained(str(folder), fix_mistral_regex=True)
    else:
        backend, template = _from_tekken(read_json(folder / "tekken.json")), folder / "chat_template.jinja"
        tokenizer = fast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
        tokenizer.chat_template = template.read_text("utf-8") if template.exists() else config.get("chat_template")
    if not tokenizer.chat_template:
        with contextlib.suppress(ImportError):
            templates = importlib.import_module("mistral_common.integrations.chat_templates.chat_templates")
            tokenizer.chat_template = templates.convert_tokenizer_to_chat_template(folder / "tekken.json")
    return tokenizer


def _from_tekken(tekken: dict[str, Any]) -> tokenizers.Tokenizer:
    """Converts tekken.json: special tokens, then tiktoken's ranks. transformers 4's converter gets the ids wrong."""
    config, named = tekken["config"], tekken.get("special_tokens")
    if not named:  # older files leave them to the library
        named = importlib.import_module("mistral_common.tokens.tokenizers.tekken").Tekkenizer.DEPRECATED_SPECIAL_TOKENS
    special = [getattr(each["token_str"], "value", each["token_str"]) for each in named]
    special += [f"<SPECIAL_{at}>" for at in range(len(special), config["default_num_special_tokens"])]
    pieces = [
        base64.b64decode(each["token_bytes"]).decode("latin-1").translate(BYTE_ALPHABET)
        for each in tekken["vocab"][: config["default_vocab_size"] - len(special)]
    ]
    ids = {piece: at for at, piece in enumerate(special + pieces)}
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    built = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    built.add_special_tokens(special)
    return built
