"""The vocabulary in a GGUF file's metadata: its tokens, their types, and which of them end an answer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from outlast.common.errors import InvalidInputError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # ggml's token types

# A file has room for three end tokens and usually names one, so llama.cpp also knows them by their text.
_END_TOKENS = frozenset(
    """<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <eos> <EOT>
    <end_of_turn> <turn|> <|tool_response> <end_of_utterance> <\uff5cend▁of▁sentence\uff5c> <|fim_pad|> <|repo_name|>
    <|file_sep|>""".split()  # noqa: SIM905 - a list would take a line for each
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_FIM_ROLES = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # the older keys come second
_MISTYPED = ("<start_of_turn>", "<end_of_turn>", "<eos>")  # some of Gemma's files call these normal tokens
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class GgufVocabulary:
    def __init__(self, path: str, metadata: Mapping[str, Any]) -> None:
        self._path, self._metadata = path, metadata
        self.model = self.get("model", str, "none")
        self.architecture = str(metadata.get("general.architecture"))
        self.tokens: list[str] = list(self.get("tokens", list, []))
        self.types = self.per_token("token_type", NORMAL).astype(np.int32)
        named = [self.id_of(role) for role in ("bos", "eos", "eot", "eom")]
        named += [at for at, token in enumerate(self.tokens) if token in _MISTYPED]
        self.types[[at for at in named if at is not None]] = CONTROL

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Returns the value of tokenizer.ggml.KEY."""
        if (value := self._metadata.get(f"tokenizer.ggml.{key}")) is None:
            return default
        if not isinstance(value, kind):
            raise self.error(f"has a tokenizer.ggml.{key} of the wrong type")
        return value

    def per_token(self, key: str, default: float) -> Any:
        values = self.get(key, np.ndarray, np.full(len(self.tokens), default))
        if len(values) != len(self.tokens):
            raise self.error(f"has {len(self.tokens):,} tokens and {len(values):,} values in tokenizer.ggml.{key}")
        return values

    def id_of(self, role: str) -> int | None:
        token_id = self.get(f"{role}_token_id", int, _SENTENCEPIECE_IDS.get(role) if self.model == "llama" else None)
        return token_id if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def added_ids(self) -> list[int]:
        """The tokens that are found in a text before the rest is split."""
        ids = np.flatnonzero(np.isin(self.types, (UNKNOWN, CONTROL, USER_DEFINED))).tolist()
        return [at for at in ids if self.tokens[at] and not self.is_padding(at)]

    def is_padding(self, token_id: int) -> bool:
        """Whether the converter made the token up, for a row of the embedding that the tokenizer does not use."""
        return self.tokens[token_id] == f"[PAD{token_id}]"

    def fim_ids(self) -> list[int]:
        """The prefix, suffix and middle tokens of fill-in-the-middle, if the file names all three."""
        found = ([at for at in map(self.id_of, roles) if at is not None] for roles in _FIM_ROLES)
        return next((ids for ids in found if len(ids) == 3), [])

    def end_ids(self) -> list[int]:
        added = {self.tokens[at]: at for at in self.added_ids()}
        ids = {self.id_of(role) for role in _END_ROLES} | {added.get(token) for token in _END_TOKENS}
        if "</s>" in added and self.types[added["</s>"]] == CONTROL:  # Gemma has it as an HTML tag
            ids.add(added["</s>"])
        if "<|return|>" in added and "<|call|>" in added:  # in Harmony, more messages of the same answer follow it
            ids.discard(added.get("<|end|>"))
        return sorted(at for at in ids if at is not None)

    def error(self, problem: str) -> InvalidInputError:
        message = f"{self._path} {problem}: name the original model with --tokenizer, to use its tokenizer instead."
        return InvalidInputError(message, "tokenizer")
