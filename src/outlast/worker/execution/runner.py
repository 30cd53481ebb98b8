"""Runs a `StepPlan`, in four phases: `prepare`, `forward`, `sample` and `collect`."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic

import numpy as np

from outlast.backends.batch import NO_STATE, Batch
from outlast.backends.protocol import Array, Backend, Sampled, SamplingFailure, SamplingRow
from outlast.common.cache_geometry import blocks_for
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.loading.lora import AdapterFiles
from outlast.worker.execution import sampling
from outlast.worker.execution.encoder_cache import EncoderCache, ImageFeatures
from outlast.worker.execution.grammars import GrammarCompiler, Matcher
from outlast.worker.execution.sampling import SequenceState
from outlast.worker.plan import (
    UNKNOWN_TOKEN,
    Admitted,
    Chunk,
    ChunkResult,
    CompileGrammar,
    EncodeImage,
    StepPlan,
    Task,
    TaskResult,
)


class ModelRunner(Generic[Array]):
    def __init__(self, backend: Backend[Array], model: Decoder, config: WorkerConfig, progress: ProgressPage) -> None:
        self.backend, self._model, self._progress = backend, model, progress
        self._batch = batch = Batch(
            max_rows=config.max_step_tokens,
            max_sequences=config.max_sequences,
            max_blocks=blocks_for(config.max_model_len),
            max_logit_rows=backend.traits.logit_rows,
            groups=len(model.cache_layout.groups),
            image_width=model.embedding.inputs if model.tower else 0,
            image_depth=model.tower_depth,
        )
        slots, logit_slots = (batch.adapter_slots, batch.logit_adapter_slots) if config.max_adapters else (None, None)
        self._has_adapters, self._has_long_rope = bool(config.max_adapters), bool(model.short_context)
        self._is_bidirectional = model.is_bidirectional
        defers = backend.traits.defers_last_mlp and model.ends_with_mlp
        self._body = body = backend.record(lambda ops: model.hidden_states(ops, batch, defers_mlp=defers), slots, batch)
        self._head = backend.record(lambda ops: model.logits(ops, body.output, batch, defers_mlp=defers), logit_slots)
        self.grammars, self._encoder = GrammarCompiler(), EncoderCache(backend, model, config.max_step_tokens)
        self._checked_adapters: set[bytes] = set()  # known to have been trained over this model's embeddings
        # By sequence id:
        self._states: dict[int, SequenceState] = {}
        self._matchers: dict[int, Matcher] = {}
        self._features: defaultdict[int, ImageFeatures] = defaultdict(ImageFeatures)
        self._sample_rows: dict[int, int] = {}  # the sequence's row in the last `sample`
        self._computed: list[tuple[Chunk, SequenceState]] = []
        self._sampled: list[tuple[Chunk, SequenceState]] = []
        self._results: list[Iterable[Sampled]] = []

    @property
    def logits(self) -> Array:
        """The logits of the last slice of rows that was sampled."""
        return self._head.output

    def prefill(self, token_ids: list[int], params: SequenceParams, block_tables: list[range]) -> ChunkResult:
        """Runs one prompt without a scheduler, to probe or time the model."""
        tables = tuple(array("i", table).tobytes() for table in block_tables)
        admitted = Admitted(0, params, array("i", token_ids).tobytes())
        self.prepare(plan := StepPlan((Chunk(0, 0, tuple(token_ids), tables, samples=1),), (admitted,)))
        self.forward(plan)
        self.sample()
        return self.collect()[0]

    def prepare(self, plan: StepPlan) -> list[TaskResult]:
        for sequence_id in plan.finished_ids:
            self._states.pop(sequence_id, None)
            self._matchers.pop(sequence_id, None)
            self._features.pop(sequence_id, None)
        for new in plan.admitted:
            token_ids, matcher = array("i", new.token_ids), self._matchers.get(new.sequence_id)
            self._states[new.sequence_id] = SequenceState(new.sequence_id, new.params, token_ids, matcher)
        self._encoder.begin_step()
        self.grammars.begin_step()
        return list(map(self._run_task, plan.tasks))

    def _run_task(self, task: Task) -> TaskResult:
        try:
            if isinstance(task, CompileGrammar):
                if matcher := self.grammars.matcher(task.grammar, task.tenant):
                    self._matchers[task.sequence_id] = matcher
                return bool(matcher)
            if isinstance(task, EncodeImage):
                self._progress.set_spans([(task.sequence_id, task.tile.start, task.tile.end)])
                return self._encoder.encode(task, self._features[task.sequence_id])
            self._progress.set_spans([(task.sequence_id, 0, 1)])
            files = AdapterFiles(task.adapter, self._model)
            if task.adapter.digest not in self._checked_adapters:
                files.check_base(self.backend.encoder_ops())
                self._checked_adapters.add(task.adapter.digest)
            self.backend.load_adapter(task.slot, files.read())
        except InvalidInputError as error:
            return str(error)
        return True

    def forward(self, plan: StepPlan) -> None:
        batch, chunks = self._batch, plan.chunks
        token_ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        self._computed = [(chunk, self._states[chunk.sequence_id]) for chunk in chunks]
        for index, (chunk, state) in enumerate(self._computed):
            state.advance(chunk)
            token_ids += chunk.token_ids
            if token_ids[-1] == UNKNOWN_TOKEN:
                token_ids[-1] = ~self._sample_rows[chunk.sequence_id]
            positions += range(chunk.start, end := chunk.end)
            owners += [index] * len(chunk.token_ids)
            batch.row_starts[index + 1], batch.context_lengths[index] = len(token_ids), end
            for group, table in enumerate(chunk.block_tables):
                batch.block_tables[group, index, : len(table) // 4] = np.frombuffer(table, np.int32)
        rows = len(token_ids)
        batch.token_ids[:rows], batch.positions[:rows] = token_ids, positions
        blocks, offsets = np.divmod(positions, BLOCK_TOKENS)
        batch.slots[:, :rows] = batch.block_tables[:, owners, blocks] * BLOCK_TOKENS + offsets
        batch.rotary_positions[:rows] = batch.positions[:rows, None]
        # This runs while the other threads wait, so what the model never reads is not written.
        if self._model.tower or self._is_bidirectional:
            batch.is_image[:rows], batch.visible_ends[:rows] = 0, batch.positions[:rows] + 1
        if self._has_adapters:
            batch.adapter_slots[:rows] = [chunks[owner].adapter_slot for owner in owners]
        if self._has_long_rope:
            batch.is_long[:rows] = [chunks[owner].is_long for owner in owners]
        if self._model.cache_layout.state:
            batch.state_sources[:rows] = batch.state_saves[:rows] = NO_STATE
        for (chunk, state), first_row in zip(self._computed, batch.row_starts[: len(chunks)].tolist(), strict=True):
            if state.params.tiles:
                self._place_images(chunk, state.params, first_row)
            if chunk.state_saves:
                batch.state_sources[first_row] = chunk.state_source
                for position, slot in chunk.state_saves:
                    batch.state_saves[first_row + position - 1 - chunk.start] = slot
        self._body.run(rows)

    def _place_images(self, chunk: Chunk, params: SequenceParams, first_row: int) -> None:
        """Writes the chunk's image features, and with M-RoPE its rotary positions."""
        batch, model, start, end = self._batch, self._model, chunk.start, chunk.end
        features = self._features[chunk.sequence_id].done
        skipped = 0  # with M-RoPE, a tile takes only as many positions as its longer side has tokens
        for tile in (tile for tile in params.tiles if tile.start < end):
            if start < tile.end:
                tokens = np.arange(max(start, tile.start), min(end, tile.end))
                rows, within = tokens - start + first_row, tokens - tile.start
                values = features[tile.start][within].reshape(len(rows), len(batch.image_features), -1)
                batch.is_image[rows], batch.image_features[:, rows] = 1, values.swapaxes(0, 1)
                batch.token_ids[rows], batch.visible_ends[rows] = model.image_token_id, tile.end
                if model.has_grid_positions:
                    places = np.stack([0 * within, *np.divmod(within, tile.grid[1])], axis=1)
                    batch.rotary_positions[rows] = tile.start - skipped + places
            if tile.end <= end:
                features.pop(tile.start, None)
                if model.has_grid_positions:
                    saved = tile.end - tile.start - max(tile.grid)
                    batch.rotary_positions[first_row + max(tile.end - start, 0) : first_row + end - start] -= saved
                    skipped += saved

    def sample(self) -> None:
        """Starts the output head and sampling for the last `forward`."""
        rows: list[int] = []
        wanted: list[SamplingRow] = []
        end_row, self._sampled, self._results, self._sample_rows = 0, self._computed, [], {}
        for chunk, state in self._sampled:
            end_row, end = end_row + len(chunk.token_ids), chunk.end
            for position in range(*chunk.scored):
                rows.append(end_row - end + position)
                wanted.append(sampling.prompt_token(state, position))
            self._sample_rows[chunk.sequence_id] = len(rows)
            for position in range(end - chunk.samples, end):
                rows.append(end_row - end + position)
                wanted.append(sampling.next_token(state, position))
        most = len(self._batch.logit_rows)
        for start in range(0, len(rows), most):
            part = slice(start, start + most)
            count = len(rows[part])
            self._batch.logit_rows[:count] = rows[part]
            if self._has_adapters:
                self._batch.logit_adapter_slots[:count] = self._batch.adapter_slots[rows[part]]
            self._head.run(count)
            self._results.append(self.backend.sample(self.logits, wanted[part], start))

    def collect(self) -> list[ChunkResult]:
        """Waits for the last `sample`, and returns a result for each of its chunks."""
        remaining = itertools.chain.from_iterable(self._results)
        results = []
        for chunk, state in self._sampled:
            result, scored = ChunkResult(), len(range(*chunk.scored))
            for index, sampled in enumerate(itertools.islice(remaining, scored + chunk.samples)):
                if result.error:
                    continue
                if isinstance(sampled, SamplingFailure):
                    result.error = (state.matcher and state.matcher.error) or sampled.value
                    result.has_bad_logits = sampled is SamplingFailure.NON_FINITE_LOGITS
                    continue
                token_id, score = sampled
                if index >= scored:
                    result.token_ids.append(token_id)
                if score:
                    (result.scores if index >= scored else result.prompt_scores).append(score)
            state.resolve_unknown(result)
            results.append(result)
        return results
