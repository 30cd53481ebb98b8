"""The engine's tokenizer, for any thread.

Callers get the transformers object, `public`, which its own calls reconfigure. The engine encodes with a copy.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.inputs.repository import Repository
from outlast.inputs.thinking import tags_of
from outlast.inputs.tokenizer_files import BYTE_ALPHABET, MISSING, load_tokenizer

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback
_ALPHABET = {character: byte for byte, character in BYTE_ALPHABET.items()}


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        *,
        trust_remote_code: bool = False,
        code_revision: str | None = None,
        origin: Repository | None = None,
    ) -> None:
        """`code_revision` is a revision of `origin`, the repository that the folder came from."""
        self.public = load_tokenizer(Path(folder), trust_remote_code, code_revision, origin)
        self._backend = copy.copy(self.public.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = self.public.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # As llguidance sees it: these tokens are not text, and a grammar can only name them.
        self._marker_ids = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.thinking_tags = tags_of(self.marker_id)
        self._anchor = self.encode("a", add_special_tokens=False)
        if self.decode(self._anchor).strip() != "a":
            raise InvalidInputError(f"{folder} has no usable tokenizer: {MISSING}", "tokenizer")
        self._bytes: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def marker_id(self, text: str) -> int | None:
        """For a tag such as <tool_call>, if it has a token of its own."""
        return self._marker_ids.get(text)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before a text."""
        lead, ids = (self.encode(part, add_special_tokens=False) for part in ("\0", f"\0{text}"))
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text, add_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary spells it."""
        return self._backend.id_to_token(token_id) or ""

    def _find_bytes(self, token_id: int) -> bytes:
        # Decoded behind another token, since some decoders drop a text's leading space.
        before = self.decode(self._anchor)
        text = self.decode([*self._anchor, token_id])[len(before) :]
        if "\ufffd" in text:
            piece = self.piece(token_id)
            if match := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _ALPHABET for character in piece):
                return bytes(_ALPHABET[character] for character in piece)
        return text.encode()

    def chat_template(self, given: str | None, *, with_tools: bool) -> str:
        """Some models have a second one for tools."""
        own = self.public.chat_template
        if isinstance(own, dict):
            own = (with_tools and own.get("tool_use")) or own.get("default")
        if not (given or own):
            raise InvalidInputError("The model has no chat template. Give one with chat_template.", "messages")
        return str(given or own)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], template: str, **options: Any) -> str:
        try:
            text: str = self.public.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise InvalidInputError(f"The chat template refused the conversation: {error}", "messages") from error
        return text
