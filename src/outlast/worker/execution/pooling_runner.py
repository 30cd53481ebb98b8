"""Runs the plans of a model that embeds or classifies: where another runner samples, this one pools."""

import numpy as np

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, Backend
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import Pooling
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.encoder import Encoder
from outlast.models.pooler import Pool
from outlast.worker.execution.runner import ModelRunner
from outlast.worker.plan import Chunk, ChunkResult, StepPlan, TaskResult

_NOT_FINITE = "The model produced values that are not finite (NaN or infinity) for this request."
_WHOLE = Pooling(reads_all=True)


class PoolingRunner(ModelRunner[Array]):
    def __init__(self, backend: Backend[Array], model: Decoder, config: WorkerConfig, progress: ProgressPage) -> None:
        super().__init__(backend, model, config, progress)
        assert model.pooler
        self._pooler = model.pooler
        self._pools: dict[int, tuple[Pooling, Pool]] = {}  # by sequence id, until its last chunk
        self._chunks: tuple[Chunk, ...] = ()
        self._pooled: list[ChunkResult] = []

    def prepare(self, plan: StepPlan) -> list[TaskResult]:
        for sequence_id in plan.finished_ids:
            self._pools.pop(sequence_id, None)
        for new in plan.admitted:
            self._pools[new.sequence_id] = new.params.pooling or _WHOLE, Pool(self._pooler.modes)
        return []

    def forward(self, plan: StepPlan) -> None:
        self._chunks, row = plan.chunks, 0
        self.model_pass.write(plan.chunks)
        if isinstance(self._model, Encoder):
            for chunk in plan.chunks:
                rows = slice(row, row := row + len(chunk.token_ids))
                self._model.write_positions(self.model_pass.batch, rows, self._pools[chunk.sequence_id][0].second_start)
        self.model_pass.run()

    def sample(self) -> None:
        """Pools the last `forward`, and runs the head for the sequences that it has ended."""
        self.backend.traits.fence()()  # its requests are suspects until it has ended, even if no row is read
        self._add_to_pools()
        self._pooled = [ChunkResult() for _ in self._chunks]
        ended = [at for at, chunk in enumerate(self._chunks) if chunk.samples]
        if not ended:
            return
        pooled = np.stack([self._pools.pop(self._chunks[at].sequence_id)[1].result() for at in ended])
        vectors = self._pooler.project(self.backend.encoder_ops(), pooled, self._model.head)
        are_finite = np.isfinite(pooled.sum(axis=1) + vectors.sum(axis=1))
        for at, vector, is_finite in zip(ended, vectors, are_finite.tolist(), strict=True):
            failed = None if is_finite else ChunkResult(error=_NOT_FINITE, has_bad_logits=True)
            self._pooled[at] = failed or ChunkResult(pooled=vector.tobytes())

    def collect(self) -> list[ChunkResult]:
        return self._pooled

    def _add_to_pools(self) -> None:
        """Reads only the rows that the pooling needs, since on a GPU they are copied to the host."""
        spans = [self._needed(chunk) for chunk in self._chunks]
        starts = self.model_pass.batch.row_starts[: len(spans)].tolist()
        rows = [
            np.arange(span.start, span.stop, dtype=np.int32) + (first - chunk.start)
            for span, first, chunk in zip(spans, starts, self._chunks, strict=True)
        ]
        if not any(spans):
            return
        hidden: Floats = self.model_pass.hidden_states(np.concatenate(rows))
        for span, chunk in zip(spans, self._chunks, strict=True):
            if span:
                self._pools[chunk.sequence_id][1].add(hidden[: len(span)], span.start)
                hidden = hidden[len(span) :]

    def _needed(self, chunk: Chunk) -> range:
        if not self._pooler.reads_all:
            return range(chunk.end - chunk.samples, chunk.end)
        first = self._pools[chunk.sequence_id][0].skipped
        return range(
            max(first, chunk.start), min(first + 1, chunk.end) if self._pooler.modes == ("cls",) else chunk.end
        )
