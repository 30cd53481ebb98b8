"""Carries out a plan: `forward`, then `sample`, then `collect`."""

from typing import Generic

import numpy as np

from outlast.backends.batch import Batch
from outlast.backends.protocol import Array, Backend, Draw, DrawFailure, Drawn
from outlast.common.messages import BLOCK_TOKENS, WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker import draws
from outlast.worker.scheduler import Chunk, ChunkResult
from outlast.worker.sequence import blocks_for

MAX_LOGIT_ROWS = 64
"""Logits are made and consumed in slices of this many rows, so scoring a long prompt takes no more memory."""


class Runner(Generic[Array]):
    def __init__(self, backend: Backend[Array], model: Decoder, config: WorkerConfig) -> None:
        self._backend = backend
        self._batch = batch = Batch(
            max_rows=config.max_step_tokens,
            max_sequences=config.max_sequences,
            max_blocks=blocks_for(config.max_model_len),
            max_logit_rows=MAX_LOGIT_ROWS,
            groups=len(model.cache_groups()),
        )
        self._body = body = backend.record(lambda ops: model.hidden_states(ops, batch), config.max_step_tokens)
        self._head = backend.record(lambda ops: model.logits(ops, body.output, batch), MAX_LOGIT_ROWS)
        self._chunks: list[Chunk] = []
        self._drawn: list[Drawn] = []

    @property
    def logits(self) -> Array:
        """Of the last slice that was sampled."""
        return self._head.output

    def forward(self, chunks: list[Chunk]) -> None:
        batch = self._batch
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        for index, (sequence, start, end) in enumerate(chunks):
            token_ids += sequence.token_ids[start:end]
            positions += range(start, end)
            owners += [index] * (end - start)
            batch.row_starts[index + 1], batch.context_lengths[index] = len(token_ids), end
            for group, table in enumerate(sequence.block_tables):
                batch.block_tables[group, index, : len(table)] = table
        rows = len(token_ids)
        batch.token_ids[:rows], batch.positions[:rows] = token_ids, positions
        blocks, offsets = np.divmod(positions, BLOCK_TOKENS)
        batch.slots[:, :rows] = batch.block_tables[:, owners, blocks] * BLOCK_TOKENS + offsets
        self._chunks = chunks
        self._body.run(rows)

    def sample(self) -> None:
        rows: list[int] = []
        wanted: list[Draw] = []
        end_row = 0
        for chunk in self._chunks:
            end_row += chunk.end - chunk.start
            for position in chunk.positions_to_score:
                rows.append(end_row - chunk.end + position)
                wanted.append(draws.prompt_token(chunk.sequence, position))
            if chunk.draws:
                rows.append(end_row - 1)
                wanted.append(draws.next_token(chunk.sequence))
        self._drawn = []
        for start in range(0, len(rows), MAX_LOGIT_ROWS):
            part = slice(start, start + MAX_LOGIT_ROWS)
            count = len(rows[part])
            self._batch.logit_rows[:count] = rows[part]
            self._head.run(count)
            self._drawn += self._backend.sample(self.logits, wanted[part])

    def collect(self) -> list[ChunkResult]:
        remaining = iter(self._drawn)
        results = []
        for chunk in self._chunks:
            result, scored = ChunkResult(), len(chunk.positions_to_score)
            for index in range(scored + chunk.draws):
                drawn = next(remaining)
                if isinstance(drawn, DrawFailure):
                    result.failure = result.failure or drawn
                    continue
                token_id, score = drawn
                if index == scored:
                    result.token_ids.append(token_id)
                if score:
                    (result.scores if index == scored else result.prompt_scores).append(score)
            results.append(result)
        return results
