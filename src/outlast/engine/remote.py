"""A sequence that a replica computes for the server's engine, which owns the request and detokenizes it."""

import asyncio
from array import array
from collections import deque

from outlast.common.ipc.messages import Add, Update
from outlast.engine.request import Request
from outlast.engine.search import Branch, Search
from outlast.frontend.request import OutputParams, PreparedRequest
from outlast.frontend.resolver import footprint
from outlast.frontend.sampling_params import SamplingParams
from outlast.frontend.tokenization.tokenizer import Tokenizer


class RemoteSequence(Search):
    """Passes the worker's updates on unchanged. The replica's journal replays it like any other request."""

    def __init__(self, add: Add, tokenizer: Tokenizer) -> None:
        params, length = add.params, add.params.prompt_length
        request = PreparedRequest(
            request_id="",
            share=add.share,
            token_ids=array("i", add.token_ids[:length]).tobytes(),
            sequence=params,
            output=OutputParams(),
            footprint=footprint(SamplingParams(), length, len(params.grammar or "")),
        )
        super().__init__(request, tokenizer)
        self.prompt_logprobs += [None] * add.scored
        self._rounds = iter([[Branch(params, add.token_ids[length:])]])
        self._updates: deque[Update] = deque()

    def next_round(self) -> list[Branch]:
        return next(self._rounds, [])

    def take(self, branch: Branch, update: Update) -> bool:
        return update.finished

    def abort(self) -> None:
        pass

    def take_prompt_results(self, update: Update) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
        self.prompt_logprobs += [None] * len(update.prompt_scores)
        self._updates.append(update)

    async def next_updates(self, request: Request) -> list[Update]:
        """Waits for updates. Returns an empty list once the request is done."""
        while True:
            request.waiter = waiter = asyncio.get_running_loop().create_future()
            if request.done or self._updates:
                return [self._updates.popleft() for _ in range(len(self._updates))]
            await waiter
