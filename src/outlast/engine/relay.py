"""One sequence that this engine runs for another, which keeps the request and makes the text."""

import asyncio
import time
from collections import deque

from outlast.common.messages import Add, Update
from outlast.common.sampling_params import SamplingParams
from outlast.engine.request import Branch, Job, Request
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import Terms
from outlast.outputs.choice import Choice, Vocabulary, Wording
from outlast.outputs.text import StopStrings
from outlast.outputs.types import RequestMetrics


class _OneBranch:
    def __init__(self, branch: Branch) -> None:
        self.choices: list[Choice] = []
        self._rounds = iter([[branch]])

    def next_round(self) -> list[Branch]:
        return next(self._rounds, [])

    def take(self, branch: Branch, update: Update) -> bool:
        return update.finished

    def abort(self) -> None:
        pass


class Relay(Job):
    """Keeps the worker's updates as they are. The journal replays it like any other job."""

    def __init__(self, add: Add, vocabulary: Vocabulary) -> None:
        rules, length = add.rules, add.rules.prompt_length
        params = SamplingParams(max_tokens=rules.max_length - length if rules.has_max_tokens else None)
        wording = Wording(params, rules, vocabulary, StopStrings(()))
        super().__init__(add.token_ids[:length], wording, _OneBranch(Branch(rules, add.token_ids[length:])))
        self.prompt_logprobs += [None] * add.scored
        self._share = add.share
        self._updates: deque[Update] = deque()

    def request(self) -> Request:
        prompt, rules = Prompt(token_ids=self.prompt_token_ids), self.wording.rules
        terms, metrics = Terms(self.wording.params), RequestMetrics(time.time())
        return Request("", prompt, terms, rules.priority, rules.seed, metrics, prepared=self, share=self._share)

    def note(self, update: Update) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
        self.prompt_logprobs += [None] * len(update.prompt_scores)
        self._updates.append(update)

    async def next_updates(self, request: Request) -> list[Update]:
        """Empty once the request is done."""
        while True:
            request.waiter = waiter = asyncio.get_running_loop().create_future()
            if request.done or self._updates:
                return [self._updates.popleft() for _ in range(len(self._updates))]
            await waiter
