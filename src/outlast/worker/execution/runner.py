"""Runs a `StepPlan`, in four phases: `prepare`, `forward`, `sample` and `collect`."""

import contextlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Generic

import numpy as np

from outlast.backends.protocol import Array, Backend, Sampled, SamplingFailure, SamplingRow
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker.disk.block_reader import BlockReader
from outlast.worker.execution import sampling
from outlast.worker.execution.adapters import AdapterLoader
from outlast.worker.execution.encoder_cache import EncoderCache, ImageFeatures
from outlast.worker.execution.forward import ForwardPass
from outlast.worker.execution.grammars import GrammarCompiler, Matcher
from outlast.worker.execution.sampling import SequenceState
from outlast.worker.plan import (
    UNKNOWN_TOKEN,
    Admitted,
    Chunk,
    ChunkResult,
    CompileGrammar,
    EncodeImage,
    LoadAdapter,
    ReadBlocks,
    StepPlan,
    TaskResult,
)


class ModelRunner(Generic[Array]):
    def __init__(self, backend: Backend[Array], model: Decoder, config: WorkerConfig, progress: ProgressPage) -> None:
        self.backend, self._model, self._progress = backend, model, progress
        self.model_pass = ForwardPass(backend, model, config)
        self.grammars, self._encoder = GrammarCompiler(), EncoderCache(backend, model, config.max_step_tokens)
        self.block_reader: BlockReader | None = None  # if there is a prefix cache on disk
        self.adapters = AdapterLoader(backend, model)
        # By sequence id:
        self._states: dict[int, SequenceState] = {}
        self._matchers: dict[int, Matcher] = {}
        self._features: defaultdict[int, ImageFeatures] = defaultdict(ImageFeatures)
        self._sample_rows: dict[int, int] = {}  # the sequence's row in the last `sample`
        self._computed: list[tuple[Chunk, SequenceState]] = []
        self._sampled: list[tuple[Chunk, SequenceState]] = []
        self._results: Iterator[Sampled] = iter(())
        self._await_step = backend.traits.fence()

    @property
    def logits(self) -> Array:
        """The logits of the last slice of rows that was sampled."""
        return self.model_pass.head.output

    def token_ids_of(self, sequence_id: int) -> "array[int]":
        return self._states[sequence_id].token_ids

    def matcher_of(self, sequence_id: int) -> Matcher | None:
        return self._matchers.get(sequence_id)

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
        results = [self._run_task(task) for task in plan.tasks if not isinstance(task, ReadBlocks)]
        if self.block_reader:  # its tasks come last
            reads = [task for task in plan.tasks if isinstance(task, ReadBlocks)]
            results += self.block_reader.run(reads, is_idle=not (plan.chunks or results))
        return results

    def _run_task(self, task: LoadAdapter | CompileGrammar | EncodeImage) -> TaskResult:
        try:
            if isinstance(task, CompileGrammar):
                if matcher := self.grammars.matcher(task.grammar, task.tenant):
                    self._matchers[task.sequence_id] = matcher
                return bool(matcher)
            if isinstance(task, EncodeImage):
                with self._working_for(task.sequence_id, task.tile.start, task.tile.end):
                    return self._encoder.encode(task, self._features[task.sequence_id])
            with self._working_for(task.sequence_id, 0, 1):
                self.adapters.load(task.adapter, task.slot)
        except InvalidInputError as error:
            return str(error)
        return True

    @contextlib.contextmanager
    def _working_for(self, sequence_id: int, start: int, end: int) -> Iterator[None]:
        """A GPU reports a fault at some later call, so the suspects change only while nothing is queued on it."""
        self._await_step()
        self._progress.set_spans([(sequence_id, start, end)])
        yield
        self.backend.traits.fence()()

    def forward(self, plan: StepPlan) -> None:
        self._computed, row = [(chunk, self._states[chunk.sequence_id]) for chunk in plan.chunks], 0
        self.model_pass.write(plan.chunks)
        for chunk, state in self._computed:
            state.advance(chunk)
            if chunk.token_ids[-1] == UNKNOWN_TOKEN:
                self.model_pass.batch.token_ids[row + len(chunk.token_ids) - 1] = ~self._sample_rows[chunk.sequence_id]
            if state.params.tiles:
                self._place_images(chunk, state.params, row)
            row += len(chunk.token_ids)
        self.model_pass.run()

    def _place_images(self, chunk: Chunk, params: SequenceParams, first_row: int) -> None:
        """Writes the chunk's image features, and with M-RoPE its rotary positions."""
        batch, model, start, end = self.model_pass.batch, self._model, chunk.start, chunk.end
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
        end_row, self._sampled, self._sample_rows = 0, self._computed, {}
        for chunk, state in self._sampled:
            end_row, end = end_row + len(chunk.token_ids), chunk.end
            for position in range(*chunk.scored):
                rows.append(end_row - end + position)
                wanted.append(sampling.prompt_token(state, position))
            self._sample_rows[chunk.sequence_id] = len(rows)
            for position in range(end - chunk.samples, end):
                rows.append(end_row - end + position)
                wanted.append(sampling.next_token(state, position))
        self._results = self.model_pass.sample(rows, wanted)
        self._await_step = self.backend.traits.fence()

    def collect(self) -> list[ChunkResult]:
        """Waits for the last `sample`, and returns a result for each of its chunks."""
        self._await_step()  # even if it sampled nothing: its requests are suspects until it has ended
        results = []
        for chunk, state in self._sampled:
            result, scored = ChunkResult(), len(range(*chunk.scored))
            for index, sampled in enumerate(itertools.islice(self._results, scored + chunk.samples)):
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
