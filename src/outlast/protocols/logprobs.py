"""Formats logprobs for chats and completions. Infinities are clamped, since JSON has none."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outlast.frontend.outputs.types import Logprob, PositionLogprobs
from outlast.frontend.tokenization.tokenizer import Tokenizer

_FLOOR = -9999.0


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _FLOOR)


def _rank_order(entry: Logprob) -> tuple[float, int]:
    return -entry.logprob, entry.rank or 0


class TextOffsets:
    """Tracks where each token begins in one choice's text. Tokens that split a character share its offset."""

    def __init__(self, tokenizer: Tokenizer, *, skips_special: bool) -> None:
        self._tokenizer, self._skips_special = tokenizer, skips_special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def of_echo(self, token_ids: Sequence[int], text: str) -> list[int]:
        if not token_ids:
            return []
        offsets = list(map(self._advance, token_ids))
        unseen, self._length = self._length - len(text), len(text)  # what the tokenizer put first, such as a BOS
        return [max(offset - unseen, 0) for offset in offsets]

    def of_output(self, token_ids: Sequence[int]) -> list[int]:
        skipped = self._tokenizer.special_ids if self._skips_special else frozenset()
        return [self._length if token_id in skipped else self._advance(token_id) for token_id in token_ids]

    def _advance(self, token_id: int) -> int:
        offset = self._length
        self._length += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return offset


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: Tokenizer
    as_token_ids: bool

    def for_completion(self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None]) -> dict[str, Any]:
        return {
            "tokens": list(map(self._name, token_ids)),
            "token_logprobs": [
                _finite(position[token_id]) if position else None
                for token_id, position in zip(token_ids, positions, strict=True)
            ],
            "top_logprobs": [self._by_name(position) if position else None for position in positions],
        }

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs], top: int) -> dict[str, Any]:
        content = []
        for token_id, position in zip(token_ids, positions, strict=True):
            ranked = sorted(position.items(), key=lambda item: _rank_order(item[1]))[: None if top == -1 else top]
            others = [self._entry(*item) for item in ranked]
            content.append(self._entry(token_id, position[token_id]) | {"top_logprobs": others})
        return {"content": content}

    def _name(self, token_id: int) -> str:
        if self.as_token_ids:
            return f"token_id:{token_id}"
        return self.tokenizer.token_bytes(token_id).decode(errors="replace")

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        """Maps token texts to logprobs. Partial characters all read as U+FFFD: the sampled or likeliest one wins."""
        named: dict[str, float] = {}
        for token_id, entry in position.items():
            named.setdefault(self._name(token_id), _finite(entry))
        return named

    def _entry(self, token_id: int, entry: Logprob) -> dict[str, Any]:
        data = list(self.tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _finite(entry), "bytes": data}
