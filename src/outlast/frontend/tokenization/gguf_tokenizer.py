"""Rebuilds a model's tokenizer from a GGUF file's metadata, as one of transformers' fast tokenizers."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from outlast.common.errors import InvalidInputError
from outlast.frontend.tokenization import gguf_encoders
from outlast.frontend.tokenization.gguf_byte_level import splitting_of
from outlast.frontend.tokenization.gguf_vocabulary import NORMAL, USER_DEFINED, GgufVocabulary
from outlast.models.loading.gguf.header import Header

Merges: TypeAlias = list[tuple[str, str]]

_SPACE = "▁"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE = "tokenizer.chat_template"
_OF_ENCODERS = {"bert": gguf_encoders.word_piece, "t5": gguf_encoders.unigram}
_MAX_PIECE = 256  # characters; it bounds the time that deriving merges takes


def gguf_tokenizer(header: Header) -> Any:
    vocabulary = GgufVocabulary(header.path, header.metadata)
    if not vocabulary.tokens:
        raise vocabulary.error("has no tokenizer")
    if vocabulary.model not in ("gpt2", "llama", "gemma4", *_OF_ENCODERS):
        raise vocabulary.error(f"has a tokenizer of the kind {vocabulary.model[:40]!r}, which Outlast does not read")
    try:
        return _build(vocabulary, chat_template=_chat_template(header.metadata), name_or_path=header.path)
    except InvalidInputError:
        raise
    except Exception as error:  # tokenizers raises the base class
        raise vocabulary.error(f"has a damaged tokenizer ({' '.join(str(error).split())[:200]})") from error


def _build(vocabulary: GgufVocabulary, **options: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    backend, tokens = tokenizers.Tokenizer(BPE()), vocabulary.tokens
    if vocabulary.model in _OF_ENCODERS:
        model, adds_bos = _OF_ENCODERS[vocabulary.model](vocabulary, backend), False
    else:
        model, adds_bos = (_byte_level if vocabulary.model == "gpt2" else _sentencepiece)(vocabulary, backend)
    is_encoder = vocabulary.architecture in gguf_encoders.ARCHITECTURES
    backend.post_processor = gguf_encoders.framing(vocabulary) if is_encoder else _framing(vocabulary, adds_bos)
    # transformers copies the backend through JSON, which is slow. So the real model goes in afterwards.
    added = vocabulary.added_ids()
    backend.model = BPE({token: at for at, token in enumerate(tokens[: max(added, default=0) + 1])}, [])
    backend.add_tokens([_added_token(vocabulary, at) for at in added])
    ids = {name: vocabulary.id_of(role) for name, role in _ROLES.items()}
    named = {name: tokens[at] for name, at in ids.items() if at in added}
    if fim_ids := vocabulary.fim_ids():
        options["fim_token_ids"] = fim_ids
    fast: Any = PreTrainedTokenizerFast
    tokenizer = fast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **named, **options)
    tokenizer.backend_tokenizer.model = model
    return tokenizer


def _byte_level(vocabulary: GgufVocabulary, backend: Any) -> tuple[BPE, bool]:
    """Sets the steps around the model. Returns the model, and whether it takes a BOS token unless the file says."""
    splitting = splitting_of(vocabulary)
    if vocabulary.get("normalizer.nfc", bool, splitting.is_nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    if not (merges := _stored_merges(vocabulary)):
        raise vocabulary.error("has no merges for its tokenizer")
    return BPE(_ids(vocabulary), merges, ignore_merges=splitting.ignores_merges), splitting.adds_bos


def _sentencepiece(vocabulary: GgufVocabulary, backend: Any) -> tuple[BPE, bool]:
    tokens = vocabulary.tokens
    for at in vocabulary.added_ids():
        if not tokens[at].strip(" "):  # the converter rewrites Gemma's runs of spaces
            tokens[at] = _SPACE * len(tokens[at])
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = vocabulary.get("metaspace.prepend_scheme", str)  # newer files have that of tokenizer.json
    if scheme != "never" and vocabulary.get("add_space_prefix", bool, not vocabulary.architecture.startswith("gemma")):
        # A text gets a space even if it begins with one, as in SentencePiece. What follows a control token gets one
        # only if it has none, because some chat templates write that space and others rely on the tokenizer.
        first, later = (
            pre_tokenizers.Metaspace(*each, False) for each in ((" ", "first"), (_SPACE, scheme or "always"))
        )
        backend.pre_tokenizer = later if scheme else pre_tokenizers.Sequence([first, later])
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    unknown = None if (unknown_id := vocabulary.id_of("unknown")) is None else tokens[unknown_id]
    merges = _stored_merges(vocabulary) or _derived_merges(vocabulary)
    options: dict[str, Any] = {"unk_token": unknown} if unknown else {}
    return BPE(_ids(vocabulary), merges, fuse_unk=True, byte_fallback=True, **options), True


def _ids(vocabulary: GgufVocabulary) -> dict[str, int]:
    size = len(vocabulary.tokens)
    while size and vocabulary.is_padding(size - 1):
        size -= 1
    return dict(zip(vocabulary.tokens, range(size), strict=False))


def _stored_merges(vocabulary: GgufVocabulary) -> Merges:
    return [merge.partition(" ")[::2] for merge in vocabulary.get("merges", list, [])]


def _derived_merges(vocabulary: GgufVocabulary) -> Merges:
    """SentencePiece joins the neighbours that make the piece with the best score, so each cut of a piece is a merge."""
    tokens, types = vocabulary.tokens, vocabulary.types
    scores = vocabulary.per_token("scores", 0).astype(np.float64)
    is_spaces = np.array([not token.strip(_SPACE) for token in tokens])
    if len(np.unique(scores[types == NORMAL])) == 1:  # converted without tokenizer.model: the ids have the same order
        scores = np.where(is_spaces, -np.inf, -np.arange(len(tokens)))
    scores[is_spaces & (types == USER_DEFINED)] = np.inf
    ids = np.flatnonzero((types == NORMAL) | is_spaces)
    ids = ids[np.lexsort(([-len(tokens[at]) for at in ids.tolist()], -scores[ids]))]
    pieces = [tokens[at] for at in ids.tolist() if len(tokens[at]) <= _MAX_PIECE]
    known = set(pieces)
    # Among equal scores SentencePiece takes the leftmost pair, and the longest left part first comes to the same.
    return [
        (left, right)
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in known and (right := piece[cut:]) in known
    ]


def _added_token(vocabulary: GgufVocabulary, token_id: int) -> AddedToken:
    """Restores what the converter drops or changes."""
    text, architecture = vocabulary.tokens[token_id], vocabulary.architecture
    is_special = vocabulary.types[token_id] != USER_DEFINED or (architecture == "gemma4" and "|" in text)
    strips = architecture == "phi3" and text not in ("<unk>", "<s>", "<|endoftext|>")
    is_phi_4 = vocabulary.get("pre", str) == "dbrx"
    return AddedToken(text, special=bool(is_special), lstrip=strips and is_phi_4, rstrip=strips, normalized=False)


def _framing(vocabulary: GgufVocabulary, adds_bos: bool) -> Any:
    """Puts the BOS and EOS tokens around a text, where the model takes them."""
    wanted = {"bos": vocabulary.get("add_bos_token", bool, adds_bos), "eos": vocabulary.get("add_eos_token", bool)}
    ids = {role: at for role in wanted if wanted[role] and (at := vocabulary.id_of(role)) is not None}
    single, second = ([part for part in ("bos", text, "eos") if part in (text, *ids)] for text in ("$A", "$B"))
    special = [{"id": role, "ids": [at], "tokens": [vocabulary.tokens[at]]} for role, at in ids.items()]
    return processors.TemplateProcessing(single, single + second, special)


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": value
        for key, value in metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(value, str)
    }
    return named if named.keys() - {"default"} else named.get("default")
