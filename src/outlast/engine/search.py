"""How a request fans out into sequences for the worker, and how their tokens become its choices."""

import abc
from array import array
from dataclasses import dataclass, field

from msgspec.structs import replace

from outlast.common.ipc.messages import Update
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.frontend.outputs.choice import Choice
from outlast.frontend.outputs.detokenizer import Detokenizer
from outlast.frontend.outputs.types import PositionLogprobs
from outlast.frontend.request import PreparedRequest
from outlast.frontend.tokenization.tokenizer import Tokenizer


@dataclass(eq=False, slots=True)
class Branch:
    """One sequence for the worker: the request's prompt, then `token_ids`."""

    params: SequenceParams
    token_ids: list[int] = field(default_factory=list)


class Search(abc.ABC):
    """A decoding strategy, which also holds a running request's results so far."""

    def __init__(self, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.prompt_token_ids = array("i", request.token_ids).tolist()
        self.prompt_logprobs: list[PositionLogprobs | None] = [None]
        self.cached_tokens: int | None = None
        self.choices: list[Choice] = []
        self._detokenizer = Detokenizer(tokenizer, request.output, request.sequence.stop_token_ids)

    @abc.abstractmethod
    def next_round(self) -> list[Branch]:
        """Returns the branches to run next, once all earlier ones have ended. An empty list ends the request."""

    @abc.abstractmethod
    def take(self, branch: Branch, update: Update) -> bool:
        """Takes a branch's new tokens. Returns True to end the branch, even if the worker would go on."""

    @abc.abstractmethod
    def abort(self) -> None: ...

    def take_prompt_results(self, update: Update) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
        for score in update.prompt_scores:
            token_id = self.prompt_token_ids[len(self.prompt_logprobs)]
            self.prompt_logprobs.append(self._detokenizer.logprobs(token_id, score))


class Samples(Search):
    """Parallel sampling: independent sequences, of which the best `n` are returned."""

    def __init__(self, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request, tokenizer)
        params, self._n, width = request.sequence, request.output.n, request.output.width
        if width > self._n and params.logprobs is None:
            params = replace(params, logprobs=0)
        self._choice_of: dict[Branch, Choice] = {}
        for index in range(width):
            prompt_logprobs = None if index else params.prompt_logprobs  # the first sequence scores the prompt
            branch = Branch(replace(params, seed=(params.seed + index) % 2**64, prompt_logprobs=prompt_logprobs))
            self._choice_of[branch] = Choice(self._detokenizer.fork(), request.sequence)
            if request.answer_so_far:
                room = params.max_length - params.prompt_length
                branch.token_ids = list(request.answer_so_far[:room])
                self.take(branch, Update(0, branch.token_ids, finished=len(branch.token_ids) == room))
        # With best_of, nothing is streamed: the best choices are known only at the end.
        self.choices = list(self._choice_of.values()) if width == self._n else []

    def next_round(self) -> list[Branch]:
        branches = [branch for branch, choice in self._choice_of.items() if not choice.mark.finish_reason]
        if not branches:
            self._keep_best()
        return branches

    def take(self, branch: Branch, update: Update) -> bool:
        choice = self._choice_of[branch]
        for at, token_id in enumerate(update.token_ids):
            score = update.scores[at] if update.scores else None
            choice.append(token_id, score, last=update.finished and at == len(update.token_ids) - 1)
            if choice.mark.finish_reason:
                return True
        return False

    def abort(self) -> None:
        for choice in self._choice_of.values():
            choice.abort()
        self._keep_best()

    def _keep_best(self) -> None:
        if not self.choices:
            ranked = sorted(self._choice_of.values(), key=lambda choice: -choice.mark.cumulative_logprob)
            self.choices = ranked[: self._n]


class Pooled(Search):
    """One sequence, which gives a vector and no choices."""

    def __init__(self, request: PreparedRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request, tokenizer)
        self.vector = b""  # in float32, once the worker has sent it

    def next_round(self) -> list[Branch]:
        return [] if self.vector else [Branch(self.request.sequence)]

    def take(self, branch: Branch, update: Update) -> bool:
        self.vector = update.pooled
        return True

    def abort(self) -> None:
        pass
