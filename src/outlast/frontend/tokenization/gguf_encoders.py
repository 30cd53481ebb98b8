"""The parts of a GGUF file's tokenizer that only encoders have: WordPiece, Unigram, and the frame around a pair."""

from typing import Any

import numpy as np
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import Unigram, WordPiece

from outlast.frontend.tokenization.gguf_vocabulary import GgufVocabulary

ARCHITECTURES = ("bert", "modern-bert", "nomic-bert")


def word_piece(vocabulary: GgufVocabulary, backend: Any) -> WordPiece:
    """The converter marks the start of a word, where BERT marks what continues one."""
    tokens = vocabulary.tokens
    for at, token in enumerate(tokens):
        if token.startswith("▁"):
            tokens[at] = token[1:]
        elif not (token[:1] + token[-1:] in ("[]", "<>") and len(token) > 2):
            tokens[at] = f"##{token}"
    lowercase = vocabulary.get("normalizer.lowercase", bool, True)
    strips = vocabulary.get("normalizer.strip_accents", bool, lowercase)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    ids = {token: at for at, token in enumerate(tokens)}
    return WordPiece(ids, unk_token=tokens[_required(vocabulary, "unknown", "[UNK]")])


def unigram(vocabulary: GgufVocabulary, backend: Any) -> Unigram:
    if (table := vocabulary.get("precompiled_charsmap", np.ndarray)) is not None:
        backend.normalizer = normalizers.Precompiled(table.tobytes())
    scheme = "always" if vocabulary.get("add_space_prefix", bool, True) else "never"
    spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    scores = vocabulary.per_token("scores", 0).tolist()
    return Unigram(list(zip(vocabulary.tokens, scores, strict=True)), _required(vocabulary, "unknown", "<unk>"))


def framing(vocabulary: GgufVocabulary) -> Any:
    """BERT's frame, or RoBERTa's, which has two separators and one token type."""
    first, last = _required(vocabulary, "bos", "[CLS]"), _required(vocabulary, "seperator", "[SEP]", "</s>")
    frame = (vocabulary.tokens[last], last), (vocabulary.tokens[first], first)
    if vocabulary.tokens[last] == "</s>":
        return processors.RobertaProcessing(*frame, add_prefix_space=False)
    return processors.BertProcessing(*frame)


def _required(vocabulary: GgufVocabulary, role: str, *usual: str) -> int:
    found = (vocabulary.tokens.index(token) for token in usual if token in vocabulary.tokens)
    if (token_id := next(found, vocabulary.id_of(role))) is None:
        raise vocabulary.error(f"has no tokenizer.ggml.{role}_token_id")
    return token_id
