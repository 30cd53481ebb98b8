"""A small model that guesses the target's tokens. It samples with the target's settings and random numbers.

It has a KV cache of its own, and catches up with a sequence only when it is asked for a guess. Draft tokens never
count as computed. The accepted ones are computed again with the next step's first guess, as rows that cost almost
nothing, so neither the KV cache nor a recurrent state is ever rolled back.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from outlast.backends.batch import NO_STATE
from outlast.backends.protocol import Sampled, SamplingFailure, SamplingRow
from outlast.common.ipc.messages import BLOCK_TOKENS, MAX_DRAFT_TOKENS, Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.sizes import ceil_div
from outlast.worker.cache.kv_cache import KvCache
from outlast.worker.execution import sampling
from outlast.worker.plan import Chunk, ChunkResult, StepPlan
from outlast.worker.sequence import Sequence
from outlast.worker.speculation.draft import Draft, Guess

_SINK_TOKENS = BLOCK_TOKENS  # a sequence's first tokens, without which attention fails

Compute = Callable[[list[Chunk], list[int], list[SamplingRow]], Iterable[Sampled]]
"""Runs the model on chunks, and samples some of their rows."""


@dataclass
class _View:
    """What the draft model sees of a sequence: its start and its end, so that a long prompt costs it little."""

    sequence: Sequence
    skipped: int  # the tokens that are left out, after the first few
    fed: int = 0  # the tokens computed so far in this step, draft tokens included
    scratch: int = NO_STATE  # the slot for the recurrent state after draft tokens


class DraftModel:
    def __init__(
        self, compute: Compute, cache: KvCache, config: WorkerConfig, identity: bytes, vocab_sizes: tuple[int, int]
    ) -> None:
        """`vocab_sizes` are the draft's and the target's, which may be padded differently."""
        self._compute, self._cache, self._config, self._identity = compute, cache, config, identity
        self._vocab_size, self._target_vocab_size = vocab_sizes
        self._stride = max((config.max_model_len - MAX_DRAFT_TOKENS - _SINK_TOKENS) // 2, 1)
        self._views: dict[int, _View] = {}

    def begin_step(self, sequence_ids: Collection[int]) -> None:
        for sequence_id in self._views.keys() - sequence_ids:
            self._drop(sequence_id)
        for view in self._views.values():
            view.fed = view.sequence.computed

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        budget, chunks, rows = self._config.max_step_tokens, list[Chunk](), list[int]()
        wanted: dict[int, SamplingRow] = {}
        for draft in sorted(drafts, key=self._lag):
            if budget and (row := self._sampling_row(draft)) and (view := self._view_of(draft)):
                chunks.append(chunk := self._chunk(view, budget))
                budget -= len(chunk.token_ids)
                if chunk.end == len(view.sequence.token_ids):
                    rows.append(self._config.max_step_tokens - budget - 1)
                    wanted[draft.state.id] = row
        sampled = dict(zip(wanted, self._compute(chunks, rows, list(wanted.values())), strict=True)) if chunks else {}
        for chunk in chunks:
            sequence = self._views[chunk.sequence_id].sequence
            self._cache.publish(sequence, chunk.start, sequence.computed)
            self._cache.record(sequence, chunk.start, sequence.computed)
        if self._cache.states:
            self._cache.states.begin_step([view.sequence for view in self._views.values()])
        return [self._guess_of(sampled.get(draft.state.id)) for draft in drafts]

    def after_step(self, plan: StepPlan, results: list[ChunkResult]) -> None:
        """It needs nothing of the target but its tokens."""

    def _lag(self, draft: Draft) -> int:
        view = self._views.get(draft.state.id)
        return draft.known - (view.skipped + view.fed if view else 0)

    def _sampling_row(self, draft: Draft) -> SamplingRow | None:
        """The target's row, or None if it names a token that the draft model lacks."""
        token_ids = draft.state.token_ids
        row = sampling.next_token(draft.state, len(token_ids) - 1)
        named = token_ids, row.banned_token_ids, row.settings.allowed_token_ids, row.settings.logit_bias
        if self._vocab_size < self._target_vocab_size and max(map(max, filter(None, named))) >= self._vocab_size:
            return None
        mask = row.mask and row.mask.ljust(ceil_div(self._vocab_size, 8), b"\0")
        return replace(row, mask=mask, logprobs=0, scored_token_ids=())

    def _guess_of(self, sampled: Sampled | None) -> Guess | None:
        if sampled is None or isinstance(sampled, SamplingFailure):
            return None
        token_id, score = sampled
        return Guess(token_id, score.logprob) if score and token_id < self._target_vocab_size else None

    def _view_of(self, draft: Draft) -> _View | None:
        """Brings the sequence's view up to date, with blocks for its tokens. Returns None if there is no room."""
        state = draft.state
        # This depends on the length alone, so that the next turn of a chat and a replay hit the prefix cache.
        skipped = max((draft.known - _SINK_TOKENS) // self._stride - 1, 0) * self._stride
        token_ids = state.token_ids[:_SINK_TOKENS] + state.token_ids[_SINK_TOKENS + skipped :]
        if len(token_ids) > self._config.max_model_len:
            return None
        # No row is left to sample from if the sequence has sat a step out.
        if (view := self._views.get(state.id)) and (view.skipped != skipped or view.fed == len(token_ids)):
            self._drop(state.id)
        if state.id not in self._views:
            params = SequenceParams(
                prompt_length=draft.known - skipped, max_length=0, cache_salt=state.params.cache_salt
            )
            add = Add(state.id, token_ids[: params.prompt_length].tolist(), params)
            if not self._admit(Sequence(add, self._identity), skipped):
                return None
        view = self._views[state.id]
        sequence = view.sequence
        sequence.token_ids[sequence.computed :] = token_ids[sequence.computed :]
        sequence.drafted = len(state.token_ids) - draft.known
        return view if self._cache.grow(sequence) else None

    def _admit(self, sequence: Sequence, skipped: int) -> bool:
        cache, states = self._cache, self._cache.states
        if len(self._views) >= self._config.max_sequences or (states and states.pool.free < 3):
            return False
        if not cache.admit(sequence, cache.find_prefix(sequence)):
            return False
        scratch = states.pool.allocate() if states else NO_STATE
        self._views[sequence.id] = _View(sequence, skipped, sequence.computed, scratch)
        return True

    def _drop(self, sequence_id: int) -> None:
        view = self._views.pop(sequence_id)
        self._cache.release(view.sequence)
        if self._cache.states:
            self._cache.states.pool.release(view.scratch)

    def _chunk(self, view: _View, budget: int) -> Chunk:
        sequence, start, states = view.sequence, view.fed, self._cache.states
        known, end = sequence.known_tokens, min(len(sequence.token_ids), start + budget)
        source, saves = NO_STATE, dict[int, int]()
        if states and sequence.state:
            source = sequence.state.slot_at(start) if start <= known else view.scratch
            if start < known:
                if known < end:  # only a chunk's last row may overwrite its source
                    sequence.state.own, view.scratch = view.scratch, sequence.state.own
                states.plan(sequence, start, min(end, known))
                saves |= sequence.state.saves
            saves.setdefault(end, view.scratch)
        view.fed, sequence.computed = end, min(end, known)
        tables = tuple(table.tobytes() for table in sequence.block_tables)
        token_ids = tuple(sequence.token_ids[start:end])
        return Chunk(sequence.id, start, token_ids, tables, state_source=source, state_saves=tuple(saves.items()))
