"""Turns a request's tokens into text, one token at a time."""

import copy
from typing import Self

from outlast.common.ipc.sequence_params import Score
from outlast.frontend.outputs.sections import splitter_for
from outlast.frontend.outputs.text import StopStrings, TextStream
from outlast.frontend.outputs.types import Logprob, PositionLogprobs
from outlast.frontend.request import OutputParams
from outlast.frontend.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Incrementally detokenizes one choice. Each choice or beam uses a `fork` of the request's detokenizer."""

    def __init__(self, tokenizer: Tokenizer, params: OutputParams, stop_token_ids: frozenset[int]) -> None:
        self.tokenizer, self.params, self.stop_token_ids = tokenizer, params, stop_token_ids
        self._drops_space, splitter = params.drops_first_space, None
        self._marker_ids: set[int | None] = set()  # which the splitter must see, even if the text leaves them out
        if params.stops_skip_reasoning:
            splitter = splitter_for(tokenizer.thinking_tags, params.stops_skip_reasoning)
            self._marker_ids = set(map(tokenizer.marker_id, tokenizer.thinking_tags.markers))
        self._stream = TextStream(StopStrings(params.stop), include_stop=params.include_stop, splitter=splitter)

    def push(self, token_id: int, *, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text to release, and the stop string that ends the choice, if any."""
        data = b"" if self._is_hidden(token_id) else self.tokenizer.token_bytes(token_id)
        if not data and token_id in self._marker_ids:
            return self._stream.push(self.tokenizer.token_bytes(token_id), may_stop=may_stop, hidden=True)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._stream.push(data, may_stop=may_stop)

    def flush(self) -> str:
        return self._stream.flush()

    def fork(self) -> Self:
        copied = copy.copy(self)
        copied._stream = copy.copy(self._stream)
        return copied

    def logprobs(self, token_id: int, score: Score, *, ranked: bool = True) -> PositionLogprobs:
        position = {token_id: Logprob(score.logprob, score.rank, self._decoded(token_id))}
        for rank, (top_id, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True), 1):
            position.setdefault(top_id, Logprob(logprob, rank if ranked else None, self._decoded(top_id)))
        return position

    def _is_hidden(self, token_id: int) -> bool:
        params = self.params
        is_skipped = params.skip_special_tokens and token_id in self.tokenizer.special_ids
        return (
            not params.detokenize
            or (token_id in self.stop_token_ids and not params.include_stop)
            or (is_skipped and token_id not in params.shown_token_ids)
        )

    def _decoded(self, token_id: int) -> str | None:
        return self.tokenizer.token_bytes(token_id).decode(errors="replace") if self.params.detokenize else None
