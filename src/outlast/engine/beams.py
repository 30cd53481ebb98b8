"""Beam search. Each round asks the worker for one token after every beam; the prefix cache holds the rest."""

import heapq
import math
from dataclasses import dataclass

from msgspec.structs import replace

from outlast.common.ipc.messages import Update
from outlast.common.ipc.sequence_params import Score
from outlast.engine.search import Branch, Search
from outlast.frontend.outputs.choice import Choice
from outlast.frontend.outputs.detokenizer import Detokenizer
from outlast.frontend.request import PreparedRequest
from outlast.frontend.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, eq=False)
class _Beam:
    """A node in the tree of beams: one token, linked to the earlier tokens through `parent`."""

    parent: "_Beam | None" = None
    token_id: int = 0
    rank: int = 0
    step: Score | None = None  # the top candidates of the step, which `rank` refers to
    length: int = 0
    logprob: float = 0.0  # cumulative
    text: Detokenizer | None = None  # only if there are stop strings to find
    stopped: bool = False

    def path(self) -> list["_Beam"]:
        path, beam = [], self
        while beam.parent:
            path.append(beam)
            beam = beam.parent
        return path[::-1]


class Beams(Search):
    def __init__(self, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request, tokenizer)
        self._output, self._width, params = request.output, request.output.width, request.sequence
        self._max_tokens = params.max_length - params.prompt_length
        self._params = replace(
            params,
            sampling=replace(params.sampling, temperature=0.0, scores_adjusted=True),
            logprobs=max(2 * self._width, params.logprobs or 0),
        )
        self._live: dict[Branch, _Beam] = {}
        self._candidates = [_Beam(text=self._detokenizer if request.output.stop else None)]
        self._complete: list[_Beam] = []
        self._strong_completions = 0

    def next_round(self) -> list[Branch]:
        candidates, self._candidates = sorted(self._candidates, key=_likeliest_first), []
        self._strong_completions += sum(beam.stopped for beam in candidates[: 2 * self._width])
        self._complete = self._best([*self._complete, *(beam for beam in candidates if beam.stopped)])
        live = [beam for beam in candidates if not beam.stopped][: self._width]
        if live and live[0].length >= self._max_tokens:
            self._complete, live = self._best(self._complete + live), []
        if not live or self._is_decided(live[0]):
            self.choices = [self._choice(beam) for beam in self._complete[: self._output.n]]
            return []
        paths = {beam: branch.token_ids[: beam.length] for branch, beam in self._live.items()}
        self._live = {
            self._branch(beam, [*paths[beam.parent], beam.token_id] if beam.parent else []): beam for beam in live
        }
        return list(self._live)

    def take(self, branch: Branch, update: Update) -> bool:
        beam, step = self._live[branch], update.scores[0]
        may_stop = beam.length >= self._output.min_tokens
        for rank, (token_id, logprob) in enumerate(zip(step.top_ids, step.top_logprobs, strict=True), 1):
            if rank > 2 * self._width or logprob == -math.inf:
                break
            text = beam.text and beam.text.fork()
            _, stop = text.push(token_id, may_stop=may_stop) if text else ("", None)
            stopped = stop is not None or token_id in self._params.stop_token_ids
            self._candidates.append(
                _Beam(beam, token_id, rank, step, beam.length + 1, beam.logprob + logprob, text, stopped)
            )
        return True

    def abort(self) -> None:
        beams = [*self._live.values(), *self._complete, *[_Beam()] * self._output.n]
        choices = [self._choice(beam) for beam in beams[: self._output.n]]
        for choice in choices:
            choice.abort()
        self.choices = choices

    def _score(self, logprob: float, length: int) -> float:
        return logprob / math.pow(length, self._output.length_penalty)

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return heapq.nlargest(self._width, beams, key=lambda beam: self._score(beam.logprob, beam.length))

    def _is_decided(self, best_live: _Beam) -> bool:
        """Whether the search can end. Without `early_stopping`, only once no live beam could change the result."""
        if len(self._complete) < self._width:
            return False
        if self._output.early_stopping is True and self._strong_completions >= self._width:
            return True
        best_possible = max(self._score(best_live.logprob, length) for length in (best_live.length, self._max_tokens))
        return best_possible <= self._score(self._complete[-1].logprob, self._complete[-1].length)

    def _branch(self, beam: _Beam, token_ids: list[int]) -> Branch:
        params = self._params
        prompt_logprobs = None if beam.length else params.prompt_logprobs
        one_token = replace(params, max_length=params.prompt_length + beam.length + 1, prompt_logprobs=prompt_logprobs)
        return Branch(one_token, token_ids)

    def _choice(self, beam: _Beam) -> Choice:
        choice, shown = Choice(self._detokenizer.fork(), self.request.sequence), self.request.sequence.logprobs or 0
        for node in beam.path():
            assert node.step
            ids, logprobs = node.step.top_ids, node.step.top_logprobs
            score = Score(logprobs[node.rank - 1], node.rank, ids[:shown], logprobs[:shown])
            choice.append(node.token_id, score, last=node.length >= self._max_tokens)
        return choice


def _likeliest_first(beam: _Beam) -> tuple[float, int]:
    """A sort key whose ties do not depend on the order of the worker's updates."""
    return -beam.logprob, beam.token_id
