"""One answer as it grows."""

import copy
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from outlast.common.rules import Rules, Score
from outlast.common.sampling_params import SamplingParams
from outlast.outputs.repetition import RepetitionDetector
from outlast.outputs.sections import Splitter
from outlast.outputs.text import StopStrings, TextStream
from outlast.outputs.types import CompletionOutput, Logprob, PositionLogprobs


class Vocabulary(Protocol):
    eos_token_id: int | None
    special_ids: frozenset[int]

    def token_bytes(self, token_id: int) -> bytes: ...


@dataclass(frozen=True)
class Wording:
    """What the choices of one request share."""

    params: SamplingParams
    rules: Rules
    vocabulary: Vocabulary
    stops: StopStrings
    shown_token_ids: frozenset[int] = frozenset()
    splitter: Splitter | None = None  # keeps stop strings out of the reasoning
    marker_ids: frozenset[int] = frozenset()  # which the splitter must see, even if the text leaves them out
    drops_first_space: bool = False  # SentencePiece puts one before a text's first word

    def text_bytes(self, token_id: int) -> bytes:
        """What the token adds to the answer's text."""
        params = self.params
        silent = (
            not params.detokenize
            or (token_id in self.rules.stop_token_ids and not params.include_stop_str_in_output)
            or (
                params.skip_special_tokens
                and token_id in self.vocabulary.special_ids
                and token_id not in self.shown_token_ids
            )
        )
        return b"" if silent else self.vocabulary.token_bytes(token_id)

    def logprobs(self, token_id: int, score: Score, *, ranked: bool = True) -> PositionLogprobs:
        position = {token_id: Logprob(score.logprob, score.rank, self._decoded(token_id))}
        for rank, (top_id, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True), 1):
            position.setdefault(top_id, Logprob(logprob, rank if ranked else None, self._decoded(top_id)))
        return position

    def _decoded(self, token_id: int) -> str | None:
        return self.vocabulary.token_bytes(token_id).decode(errors="replace") if self.params.detokenize else None


class ChoiceText:
    """Turns the tokens of one choice into its text."""

    def __init__(self, wording: Wording) -> None:
        self._wording, self._drops_space = wording, wording.drops_first_space
        include_stop = wording.params.include_stop_str_in_output
        self._stream = TextStream(wording.stops, include_stop=include_stop, splitter=wording.splitter)

    def push(self, token_id: int, *, may_stop: bool) -> tuple[str, str | None]:
        """The text to release, and the stop string that ends the choice, if any."""
        wording = self._wording
        data = wording.text_bytes(token_id)
        if not data and token_id in wording.marker_ids:
            return self._stream.push(wording.vocabulary.token_bytes(token_id), may_stop=may_stop, hidden=True)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._stream.push(data, may_stop=may_stop)

    def flush(self) -> str:
        return self._stream.flush()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._stream = copy.copy(self._stream)
        return twin


class Mark(NamedTuple):
    """How far a choice has come."""

    tokens: int = 0
    pieces: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Choice:
    """One thread writes and any may read, with no lock: the lists only grow, and `mark` is replaced whole."""

    def __init__(self, wording: Wording) -> None:
        self.mark = Mark()
        self.token_ids: list[int] = []
        self._wording = wording
        self._text = ChoiceText(wording)
        detection = wording.params.repetition_detection
        self._detector = RepetitionDetector(detection) if detection else None
        self._pieces: list[str] = []
        self._logprobs: list[PositionLogprobs] = []

    def append(self, token_id: int, score: Score | None, *, last: bool) -> None:
        """`last` says that there is no room for another token."""
        wording = self._wording
        params, vocabulary = wording.params, wording.vocabulary
        is_stop_token = token_id in wording.rules.stop_token_ids
        text, stop = self._text.push(token_id, may_stop=len(self.token_ids) >= params.min_tokens)

        stop_reason: int | str | None = stop
        if is_stop_token and stop is None and (token_id != vocabulary.eos_token_id or params.ignore_eos):
            stop_reason = token_id
        finish_reason = "stop" if is_stop_token or stop else "length" if last else None
        self.token_ids.append(token_id)
        repeats = self._detector and self._detector.push(token_id)
        if repeats and not finish_reason and len(self.token_ids) >= params.min_tokens:
            finish_reason, stop_reason = "repetition", "repetition_detected"
        if score and params.num_logprobs is not None:
            self._logprobs.append(wording.logprobs(token_id, score, ranked=not params.logprob_token_ids))
        self._publish(text, score.logprob if score else 0.0, finish_reason, stop_reason)

    def abort(self) -> None:
        if not self.mark.finish_reason:
            self._publish("", 0.0, "abort", None)

    def between(self, index: int, start: Mark, end: Mark) -> CompletionOutput:
        scored = self._wording.params.num_logprobs is not None
        return CompletionOutput(
            index,
            "".join(self._pieces[start.pieces : end.pieces]),
            self.token_ids[start.tokens : end.tokens],
            end.cumulative_logprob if scored or end.cumulative_logprob else None,
            self._logprobs[start.tokens : end.tokens] if scored else None,
            end.finish_reason,
            end.stop_reason,
        )

    def _publish(self, text: str, logprob: float, finish_reason: str | None, stop_reason: int | str | None) -> None:
        if finish_reason:
            text += self._text.flush()
        if text:
            self._pieces.append(text)
        total = self.mark.cumulative_logprob + logprob
        self.mark = Mark(len(self.token_ids), len(self._pieces), total, finish_reason, stop_reason)
