"""Guesses tokens with the model's own multi-token prediction (MTP) layer.

That layer reads the model's hidden states, which exist only during a step. So its keys and values are stored after
every step, in the model's own KV blocks, and share their prefix cache. A block's last entry depends on the token after
the block, which may differ after a cache hit. That can only make a guess worse.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import SamplingFailure
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.prediction import PredictionDecoder
from outlast.worker.cache.kv_cache import KvCache
from outlast.worker.execution import sampling
from outlast.worker.execution.forward import ForwardPass
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.plan import Chunk, ChunkResult, StepPlan
from outlast.worker.speculation.draft import Draft, Guess


class _Hidden(NamedTuple):
    length: int  # of the sequence whose last token this state predicted
    state: Floats


class PredictionLayer:
    def __init__(
        self, runner: ModelRunner[Any], model: Decoder, cache: KvCache, config: WorkerConfig, rows: int
    ) -> None:
        """It guesses for up to `rows` sequences at a time."""
        self._runner, self._cache, self._rows = runner, cache, rows
        config = msgspec.structs.replace(config, max_adapters=0)
        self._storing = ForwardPass(runner.backend, PredictionDecoder.of(model, only_stores=True), config)
        config = msgspec.structs.replace(config, max_step_tokens=rows, max_sequences=rows)
        self.guessing = ForwardPass(runner.backend, PredictionDecoder.of(model, only_stores=False), config)
        self._hidden: dict[int, _Hidden] = {}

    def after_step(self, plan: StepPlan, results: list[ChunkResult]) -> None:
        if not plan.chunks:
            return
        states = self._runner.model_pass.hidden_states()
        shifted, end_row, self._hidden = [], 0, {}
        for chunk, result in zip(plan.chunks, results, strict=True):
            end_row, first_sampled = end_row + len(chunk.token_ids), len(chunk.token_ids) - chunk.samples
            following = self._runner.token_ids_of(chunk.sequence_id)[chunk.start + 1 : chunk.start + 1 + first_sampled]
            following.extend(result.token_ids + [0] * (chunk.samples - len(result.token_ids)))
            shifted.append(Chunk(chunk.sequence_id, chunk.start, tuple(following), chunk.block_tables))
            if chunk.samples:
                rejected = chunk.samples - 1 - _common_length(chunk.token_ids[first_sampled + 1 :], result.token_ids)
                self._hidden[chunk.sequence_id] = _Hidden(chunk.end - rejected + 1, states[end_row - 1 - rejected])
        _run(self._storing, shifted, states)

    def begin_step(self, sequence_ids: Collection[int]) -> None:
        """The last step has left all that is needed."""

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        ready, chunks, wanted = list(filter(self._is_ready, drafts)), [], []
        if not ready:
            return [None] * len(drafts)
        for draft in ready:
            token_ids, tables = draft.state.token_ids, tuple(table.tobytes() for table in draft.sequence.block_tables)
            chunks.append(Chunk(draft.state.id, len(token_ids) - 2, (token_ids[-1],), tables))
            wanted.append(
                replace(sampling.next_token(draft.state, len(token_ids) - 1), logprobs=0, scored_token_ids=())
            )
        _run(self.guessing, chunks, np.stack([self._hidden[draft.state.id].state for draft in ready]))
        results, guesses = self.guessing.sample(list(range(len(ready))), wanted), {}
        for draft, sampled, state in zip(ready, results, self.guessing.hidden_states(), strict=True):
            if not isinstance(sampled, SamplingFailure) and sampled[1]:
                guesses[draft] = Guess(sampled[0], sampled[1].logprob)
                self._hidden[draft.state.id] = _Hidden(len(draft.state.token_ids) + 1, state)
        return list(map(guesses.get, drafts))

    def _is_ready(self, draft: Draft) -> bool:
        """Whether there is a hidden state for the draft's last token, and a cache slot."""
        length, hidden = len(draft.state.token_ids), self._hidden.get(draft.state.id)
        if not (hidden and hidden.length == length):
            return False
        has_spare_blocks = self._cache.pool.free > self._rows * len(draft.sequence.block_tables)  # for the real tokens
        return length == draft.known or (
            has_spare_blocks and self._cache.grow(draft.sequence, length - 1 - draft.known)
        )


def _run(model_pass: ForwardPass[Any], chunks: list[Chunk], states: Floats) -> None:
    model_pass.write(chunks)
    model_pass.batch.is_image[: len(states)], model_pass.batch.image_features[0, : len(states)] = 1, states
    model_pass.run()


def _common_length(draft_ids: tuple[int, ...], sampled_ids: list[int]) -> int:
    matches = (draft_id == sampled_id for draft_id, sampled_id in zip(draft_ids, sampled_ids, strict=False))
    return [*matches, False].index(False)
