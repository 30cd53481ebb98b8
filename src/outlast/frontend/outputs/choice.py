"""One choice of a request, as its tokens arrive."""

from typing import NamedTuple

from outlast.common.ipc.sequence_params import Score, SequenceParams
from outlast.frontend.outputs.detokenizer import Detokenizer
from outlast.frontend.outputs.repetition import RepetitionDetector
from outlast.frontend.outputs.types import CompletionOutput, PositionLogprobs


class Mark(NamedTuple):
    """A snapshot of a choice's progress."""

    tokens: int = 0
    pieces: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Choice:
    """A choice's output. One thread writes and any reads, lock-free: lists only grow, and `mark` is swapped whole."""

    def __init__(self, detokenizer: Detokenizer, sequence: SequenceParams) -> None:
        self.mark = Mark()
        self.token_ids: list[int] = []
        self._detokenizer = detokenizer
        self._is_scored, self._is_ranked = sequence.logprobs is not None, not sequence.logprob_token_ids
        detection = detokenizer.params.repetition_detection
        self._detector = RepetitionDetector(detection) if detection else None
        self._pieces: list[str] = []
        self._logprobs: list[PositionLogprobs] = []

    def append(self, token_id: int, score: Score | None, *, last: bool) -> None:
        """Adds a token and checks the stop conditions. `last` means that there is no room for another token."""
        detokenizer, params = self._detokenizer, self._detokenizer.params
        is_stop_token = token_id in detokenizer.stop_token_ids
        text, stop = detokenizer.push(token_id, may_stop=len(self.token_ids) >= params.min_tokens)

        stop_reason: int | str | None = stop
        if is_stop_token and stop is None and (token_id != detokenizer.tokenizer.eos_token_id or params.ignore_eos):
            stop_reason = token_id
        finish_reason = "stop" if is_stop_token or stop else "length" if last else None
        self.token_ids.append(token_id)
        repeats = self._detector and self._detector.push(token_id)
        if repeats and not finish_reason and len(self.token_ids) >= params.min_tokens:
            finish_reason, stop_reason = "repetition", "repetition_detected"
        if score and self._is_scored:
            self._logprobs.append(detokenizer.logprobs(token_id, score, ranked=self._is_ranked))
        self._publish(text, score.logprob if score else 0.0, finish_reason, stop_reason)

    def abort(self) -> None:
        if not self.mark.finish_reason:
            self._publish("", 0.0, "abort", None)

    def between(self, index: int, start: Mark, end: Mark) -> CompletionOutput:
        return CompletionOutput(
            index,
            "".join(self._pieces[start.pieces : end.pieces]),
            self.token_ids[start.tokens : end.tokens],
            end.cumulative_logprob if self._is_scored or end.cumulative_logprob else None,
            self._logprobs[start.tokens : end.tokens] if self._is_scored else None,
            end.finish_reason,
            end.stop_reason,
        )

    def _publish(self, text: str, logprob: float, finish_reason: str | None, stop_reason: int | str | None) -> None:
        if finish_reason:
            text += self._detokenizer.flush()
        if text:
            self._pieces.append(text)
        total = self.mark.cumulative_logprob + logprob
        self.mark = Mark(len(self.token_ids), len(self._pieces), total, finish_reason, stop_reason)
