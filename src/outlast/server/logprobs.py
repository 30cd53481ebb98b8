"""Logprobs in the shapes of the two OpenAI routes. Every number is finite, since JSON has no others."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outlast.inputs.tokenizer import Tokenizer
from outlast.outputs.types import Logprob, PositionLogprobs

_FLOOR = -9999.0


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _FLOOR)


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: Tokenizer
    as_token_ids: bool

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None], offset: int
    ) -> dict[str, list[Any]]:
        """`offset` is the length of the tokens that came before."""
        tokens = list(map(self._name, token_ids))
        return {
            "tokens": tokens,
            "token_logprobs": [
                _finite(position[token_id]) if position else None
                for token_id, position in zip(token_ids, positions, strict=True)
            ],
            "top_logprobs": [self._by_name(position) if position else None for position in positions],
            "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
        }

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs], top: int) -> dict[str, Any]:
        content = []
        for token_id, position in zip(token_ids, positions, strict=True):
            ranked = sorted(position.items(), key=lambda item: item[1].rank or 0)[: None if top == -1 else top]
            others = [self._entry(*item) for item in ranked]
            content.append(self._entry(token_id, position[token_id]) | {"top_logprobs": others})
        return {"content": content}

    def _name(self, token_id: int) -> str:
        if self.as_token_ids:
            return f"token_id:{token_id}"
        return self.tokenizer.token_bytes(token_id).decode(errors="replace")

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        """Parts of characters all read as U+FFFD. The first of them stands: the chosen, or else the best."""
        named: dict[str, float] = {}
        for token_id, entry in position.items():
            named.setdefault(self._name(token_id), _finite(entry))
        return named

    def _entry(self, token_id: int, entry: Logprob) -> dict[str, Any]:
        data = list(self.tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _finite(entry), "bytes": data}
