"""The engine's tokenizer, which is thread-safe.

Callers get the transformers object, `public`, whose methods change its settings. So the engine encodes with a copy.
"""

import bisect
import copy
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from outlast.common.errors import InvalidInputError
from outlast.common.machine import release_free_memory
from outlast.frontend.hub.repository import Repository
from outlast.frontend.thinking import tags_of
from outlast.frontend.tokenization.tokenizer_files import BYTE_ALPHABET, MISSING, load_tokenizer

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback
_ALPHABET = {character: byte for byte, character in BYTE_ALPHABET.items()}
_LONG_TEXT = 100_000  # characters, for which the tokenizer takes about 20 MB in small blocks
_CONTROL_TOKEN = re.compile(r"</?(think|tool_call|tool_response)>|<.*[|\uff5c].*>")  # whether marked special or not


def _own_copy(backend: Any) -> Any:
    """Copies a tokenizer without its truncation and padding. Both share the large vocabulary, which never changes."""
    steps = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps.normalizer, steps.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    steps.post_processor, steps.decoder = backend.post_processor, backend.decoder
    own, added = copy.copy(steps), sorted(backend.get_added_tokens_decoder().items())
    # An added token keeps its id only if the model has it. Any other would be numbered anew.
    own.model = tokenizers.models.BPE({token.content: token_id for token_id, token in added}, [])
    own.add_tokens([token for _, token in added])
    own.model = backend.model
    return own


class Tokenizer:
    def __init__(self, folder: Path, *, origin: Repository | None = None, code_revision: str | None = None) -> None:
        """`folder` may be a GGUF file. `origin` is the repository that it came from, with code at `code_revision`."""
        self.public = load_tokenizer(Path(folder), bool(origin and origin.trust_remote_code), code_revision, origin)
        self._backend = _own_copy(self.public.backend_tokenizer)
        self.eos_token_id: int | None = self.public.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._added = {token_id: token.content for token_id, token in added.items()}
        own = self.public.chat_template
        templates = "".join(own.values()) if isinstance(own, dict) else own or ""
        self._marker_ids = self.markers_for(templates)
        self.thinking_tags = tags_of(self.marker_id, templates)
        self._anchor = self.encode("a", add_special_tokens=False)
        if self.decode(self._anchor).strip() != "a":
            raise InvalidInputError(f"{folder} has no usable tokenizer: {MISSING}", "tokenizer")
        # What add_special_tokens puts around a text.
        framed = self._backend.encode("a")
        start = framed.sequence_ids.index(0)
        self.prefix_ids: list[int] = framed.ids[:start]
        self.suffix_ids: list[int] = framed.ids[start + len(self._anchor) :]
        self._bytes: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    @functools.cached_property
    def has_space_prefix(self) -> bool:
        """Whether the tokenizer puts a space before a text's first word, which decoding takes away."""
        return self.decode(self.encode_continuation(" a")) == "a"

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def markers_for(self, template: str) -> dict[str, int]:
        """Returns the control tokens. Other added tokens, such as Gemma's HTML tags, are ordinary text."""
        return {
            text: token_id
            for token_id, text in self._added.items()
            if token_id in self.special_ids
            or _CONTROL_TOKEN.fullmatch(text)
            or (text[0] + text[-1] in ("<>", "[]") and text in template)
        }

    @property
    def added_text_ids(self) -> list[int]:
        """The added tokens that are ordinary text."""
        return [token_id for token_id, text in self._added.items() if text not in self._marker_ids]

    @property
    def markers(self) -> Mapping[str, int]:
        """The ids of the control tokens, by their text."""
        return self._marker_ids

    def marker_id(self, text: str) -> int | None:
        """Returns the id of a tag such as <tool_call>, if the tag is a control token."""
        return self._marker_ids.get(text)

    def encode(self, text: str, *, add_special_tokens: bool, cuts: Sequence[int] = ()) -> list[int]:
        """Tokenizes text. An added token that contains one of the sorted offsets `cuts` is read as ordinary text."""
        if cuts:
            ids = self._encode_with_cuts(text, cuts)
            ids = self.prefix_ids + ids + self.suffix_ids if add_special_tokens else ids
        else:  # the batch form releases the GIL
            ids = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if len(text) > _LONG_TEXT:
            release_free_memory()
        return ids

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Tokenizes texts together, without special tokens around them."""
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def head(self, text: str, tokens: int) -> str:
        """Returns the start of the text that its first `tokens` tokens cover."""
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        if len(encoding) <= tokens:
            return text
        return text[: min(encoding.token_to_chars(tokens - 1)[1], encoding.token_to_chars(tokens)[0])]

    def control_cuts(self, text: str) -> list[int]:
        """Returns the `cuts` with which every control token in the text is read as ordinary text."""
        return [match.start() + 1 for match in self._control_pattern.finditer(text)]

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._marker_ids)) or "(?!)")

    @functools.cached_property
    def pair_frame(self) -> tuple[list[list[int]], int | None]:
        """The special tokens before, between and after a pair of texts, and how many have the first token type."""
        framed = self._backend.encode("a", "a")
        first, second, size = framed.sequence_ids.index(0), framed.sequence_ids.index(1), len(self._anchor)
        frame = [framed.ids[:first], framed.ids[first + size : second], framed.ids[second + size :]]
        return frame, framed.type_ids.index(1) - size if 1 in framed.type_ids else None

    def lowercase(self) -> None:
        """Makes every text lowercase, but for its special tokens. It must precede any use by other threads."""
        steps = [tokenizers.normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])

    def _encode_with_cuts(self, text: str, cuts: Sequence[int]) -> list[int]:
        """Re-encodes only the runs between added tokens that hold a cut, since each run is tokenized independently."""

        def has_cut(start: int, end: int) -> bool:
            return bisect.bisect_right(cuts, start) < bisect.bisect_left(cuts, end)

        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        ids: list[int] = []
        run_at = run_start = 0  # in the ids, and in the text
        for at, token_id in enumerate(encoding.ids):
            if token_id in self._added:
                start, end = encoding.token_to_chars(at)
                if self._added[token_id] in text[start:end] and not has_cut(start, end):
                    if has_cut(run_start, start):
                        ids[run_at:] = self._encode_plain(text[run_start:start], is_first=not run_start)
                    run_at, run_start = len(ids) + 1, end
            ids.append(token_id)
        if has_cut(run_start, len(text)):
            ids[run_at:] = self._encode_plain(text[run_start:], is_first=not run_start)
        return ids

    @functools.cached_property
    def _plain(self) -> tuple[Any, str]:
        """The same tokenizer without added tokens, and a dummy token that stands for whatever precedes a run."""
        plain, stand_in = tokenizers.Tokenizer(self._backend.model), secrets.token_hex(16)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        plain.add_special_tokens([stand_in])
        return plain, stand_in

    def _encode_plain(self, text: str, *, is_first: bool) -> list[int]:
        plain, stand_in = self._plain
        found = plain.encode_batch_fast([text if is_first else stand_in + text])[0].ids[0 if is_first else 1 :]
        ids, unknown = [], self.public.unk_token_id
        for token_id in found:
            if token_id != unknown and (piece := self._added.get(token_id, "")) in self._marker_ids:
                # The model's own vocabulary has it too.
                ids += [token.id for character in piece for token in plain.model.tokenize(character)]
            else:
                ids.append(token_id)
        return ids

    def encode_continuation(self, text: str, cuts: Sequence[int] = ()) -> list[int]:
        """Tokenizes text that continues other text, so without the leading space that some tokenizers add."""
        lead = self.encode("\0", add_special_tokens=False)
        ids = self.encode(f"\0{text}", add_special_tokens=False, cuts=[cut + 1 for cut in cuts])
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text, add_special_tokens=False, cuts=cuts)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds to a text, which may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary spells it."""
        return self._backend.id_to_token(token_id) or ""

    def piece_id(self, piece: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(piece)
        return token_id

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
        """Returns the given template, or else the model's own. Some models have a separate one for tools."""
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
