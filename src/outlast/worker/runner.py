"""Carries out a plan: `forward`, then `sample`, then `collect`."""

import itertools
from collections.abc import Iterable
from typing import Generic

import numpy as np

from outlast.backends.batch import NO_STATE, Batch
from outlast.backends.protocol import Array, Backend, Draw, DrawFailure, Drawn
from outlast.common.cache_geometry import blocks_for
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker import draws
from outlast.worker.scheduler import Chunk, ChunkResult
from outlast.worker.sequence import UNKNOWN_TOKEN


class Runner(Generic[Array]):
    def __init__(self, backend: Backend[Array], model: Decoder, config: WorkerConfig) -> None:
        self._backend, self.overlaps = backend, backend.traits.overlaps
        self._batch = batch = Batch(
            max_rows=config.max_step_tokens,
            max_sequences=config.max_sequences,
            max_blocks=blocks_for(config.max_model_len),
            max_logit_rows=backend.traits.logit_rows,
            groups=len(model.cache_layout.groups),
            image_width=model.embedding.inputs if model.tower else 0,
            image_depth=model.tower_depth,
        )
        self._has_grid_positions, self._picture_token_id = model.has_grid_positions, model.picture_token_id
        self._short_context = model.short_context
        slots, logit_slots = (batch.adapter_slots, batch.logit_adapter_slots) if config.max_adapters else (None, None)
        self._body = body = backend.record(lambda ops: model.hidden_states(ops, batch), slots, batch)
        self._head = backend.record(lambda ops: model.logits(ops, body.output, batch), logit_slots)
        self._chunks: list[Chunk] = []
        self._wanted: list[tuple[int, int]] = []  # of each sampled chunk: how many positions it scores, and draws
        self._drawn: list[Iterable[Drawn]] = []
        self._draw_numbers: dict[int, int] = {}  # by sequence, among the draws of the last sample

    @property
    def logits(self) -> Array:
        """Of the last slice that was sampled."""
        return self._head.output

    def take_seconds(self) -> dict[str, float]:
        return self._backend.take_seconds()

    def forward(self, chunks: list[Chunk]) -> None:
        batch = self._batch
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        for index, (sequence, start, end) in enumerate(chunks):
            token_ids += sequence.token_ids[start:end]
            if token_ids[-1] == UNKNOWN_TOKEN:
                token_ids[-1] = ~self._draw_numbers[sequence.id]
            positions += range(start, end)
            owners += [index] * (end - start)
            batch.row_starts[index + 1], batch.context_lengths[index] = len(token_ids), end
            for group, table in enumerate(sequence.block_tables):
                batch.block_tables[group, index, : len(table)] = table
        rows = len(token_ids)
        batch.token_ids[:rows], batch.positions[:rows] = token_ids, positions
        blocks, offsets = np.divmod(positions, BLOCK_TOKENS)
        batch.slots[:, :rows] = batch.block_tables[:, owners, blocks] * BLOCK_TOKENS + offsets
        batch.rotary_positions[:rows], batch.is_image[:rows] = batch.positions[:rows, None], 0
        batch.adapter_slots[:rows] = [chunks[owner].sequence.adapter_slot for owner in owners]
        if self._short_context:
            batch.is_long[:rows] = [len(chunks[owner].sequence.token_ids) > self._short_context for owner in owners]
        batch.sight_ends[:rows] = batch.positions[:rows] + 1
        batch.state_sources[:rows] = batch.state_saves[:rows] = NO_STATE
        for chunk, first_row in zip(chunks, batch.row_starts[: len(chunks)].tolist(), strict=True):
            if chunk.sequence.rules.tiles:
                self._place_tiles(chunk, first_row)
            if state := chunk.sequence.state:
                batch.state_sources[first_row] = state.source
                for position, slot in state.saves.items():
                    batch.state_saves[first_row + position - 1 - chunk.start] = slot
        self._chunks = chunks
        self._body.run(rows)

    def _place_tiles(self, chunk: Chunk, first_row: int) -> None:
        batch, (sequence, start, end) = self._batch, chunk
        skipped = 0  # on a grid, a tile takes only as many positions as its longer side has tokens
        for tile in sequence.tiles_within(0, end):
            if start < tile.end:
                tokens = np.arange(max(start, tile.start), min(end, tile.end))
                rows, within = tokens - start + first_row, tokens - tile.start
                features = sequence.features[tile.start][within].reshape(len(rows), len(batch.image_features), -1)
                batch.is_image[rows], batch.image_features[:, rows] = 1, features.swapaxes(0, 1)
                batch.token_ids[rows], batch.sight_ends[rows] = self._picture_token_id, tile.end
                if self._has_grid_positions:
                    places = np.stack([0 * within, *np.divmod(within, tile.grid[1])], axis=1)
                    batch.rotary_positions[rows] = tile.start - skipped + places
            if tile.end <= end:
                sequence.features.pop(tile.start, None)
                if self._has_grid_positions:
                    saved = tile.end - tile.start - max(tile.grid)
                    batch.rotary_positions[first_row + max(tile.end - start, 0) : first_row + end - start] -= saved
                    skipped += saved

    def sample(self) -> None:
        rows: list[int] = []
        wanted: list[Draw] = []
        end_row, self._wanted, self._drawn, self._draw_numbers = 0, [], [], {}
        for chunk in self._chunks:
            end_row += chunk.end - chunk.start
            scored, drawing = chunk.positions_to_score, chunk.positions_to_draw
            self._wanted.append((len(scored), len(drawing)))
            self._draw_numbers[chunk.sequence.id] = len(rows) + len(scored)
            for positions, draw in ((scored, draws.prompt_token), (drawing, draws.next_token)):
                for position in positions:
                    rows.append(end_row - chunk.end + position)
                    wanted.append(draw(chunk.sequence, position))
        most = len(self._batch.logit_rows)
        for start in range(0, len(rows), most):
            part = slice(start, start + most)
            count = len(rows[part])
            self._batch.logit_rows[:count] = rows[part]
            self._batch.logit_adapter_slots[:count] = self._batch.adapter_slots[rows[part]]
            self._head.run(count)
            self._drawn.append(self._backend.sample(self.logits, wanted[part], start))

    def collect(self) -> list[ChunkResult]:
        remaining = itertools.chain.from_iterable(self._drawn)
        results = []
        for scored, drawing in self._wanted:
            result = ChunkResult()
            for index, drawn in enumerate(itertools.islice(remaining, scored + drawing)):
                if isinstance(drawn, DrawFailure):
                    result.failure = result.failure or drawn
                elif not result.failure:
                    token_id, score = drawn
                    if index >= scored:
                        result.token_ids.append(token_id)
                    if score:
                        (result.scores if index >= scored else result.prompt_scores).append(score)
            results.append(result)
        return results
