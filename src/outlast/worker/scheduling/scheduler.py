"""The scheduler: continuous batching with chunked prefill. Plain data in, a plan out: no tensors, I/O or clock.

A step has a token budget. Each decoding sequence gets one token, and the prefills share the rest round-robin.
"""

from collections import Counter
from collections.abc import Mapping

from cachetools import LRUCache

from outlast.backends.batch import NO_STATE
from outlast.common.fair_queue import MAX_OVERTAKES, Share
from outlast.common.ipc.messages import Abort, Add, Commands, Load, Step, Update
from outlast.worker.cache.block_hashes import BlockHashes
from outlast.worker.cache.kv_cache import KvCache
from outlast.worker.plan import UNKNOWN_TOKEN, Admitted, BlocksRead, Chunk, ChunkResult, StepPlan, TaskResult
from outlast.worker.scheduling.admission import Admission
from outlast.worker.scheduling.prerequisites import Prerequisites
from outlast.worker.scheduling.prompt_scores import PromptScores
from outlast.worker.sequence import Sequence


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        *,
        max_sequences: int,
        max_step_tokens: int,
        max_adapters: int = 0,
        whole_tiles: bool = False,
        identity: bytes = b"",
        short_context: int = 0,
    ) -> None:
        """With `whole_tiles`, no chunk ends within an image. Block hashes carry the model's `identity`. A sequence that
        grows past `short_context` switches to LongRoPE's long factors, and is recomputed.
        """
        self.cache, self._scores = cache, PromptScores()
        slots = min(max_sequences, max_step_tokens, cache.states.max_sequences if cache.states else 1 << 30)
        self._prerequisites = Prerequisites(max_adapters)
        self._admission = Admission(cache, self._prerequisites, self._scores, slots=slots, step_tokens=max_step_tokens)
        self.running = self._admission.running
        self._max_step_tokens, self._whole_tiles = max_step_tokens, whole_tiles
        self._identity, self._short_context = identity, short_context
        self._tile_ran_alone = False
        self._turns = 0
        self._last_turns: Counter[object] = Counter()  # by tenant, and by `Sequence.queue_key`
        self._sequences: dict[int, Sequence] = {}
        self._latest_hashes: LRUCache[Share, BlockHashes] = LRUCache(8)  # the latest sequence's, for each recent call
        self._finished_ids: list[int] = []
        self._updates: list[Update] = []
        self._load = Load()

    @property
    def is_idle(self) -> bool:
        return not (self._sequences or self._finished_ids)  # the runner frees a sequence when a plan lists its id

    @property
    def has_suspects(self) -> bool:
        return any(sequence.is_suspect for sequence in self._sequences.values())

    def apply_commands(self, commands: Commands) -> None:
        replayed, fresh = list[Sequence](), list[Sequence]()
        for command in commands:
            if isinstance(command, Abort):
                if sequence := self._sequences.get(command.sequence_id):
                    self._remove(sequence)
            elif error := self._length_error(command):
                self._updates.append(Update(command.sequence_id, error=error, input_at_fault=True))
            else:
                length = len(command.token_ids)
                sequence = self._sequences[command.sequence_id] = Sequence(command, self._identity_at(length))
                if sibling := self._latest_hashes.get(command.share):
                    sequence.hashes.inherit(sibling)
                sequence.hashes.first(0, sequence.reusable_blocks)
                self._latest_hashes[command.share] = sequence.hashes
                (replayed if length > command.params.prompt_length or sequence.is_suspect else fresh).append(sequence)
        # Replays go first, least work first, so they claim their surviving blocks before those can be evicted.
        for sequence in sorted(replayed, key=self.cache.tokens_to_compute) + fresh:
            if sequence.id in self._sequences:
                self._admission.add(sequence)

    def decoding(self) -> list[tuple[Sequence, int]]:
        """The sequences that may get draft tokens in the next step, each with the most that it has room for."""
        ready = (
            each for each in self._unfinished() if each.computed == len(each.token_ids) - 1 and not each.is_suspect
        )
        return [(sequence, self._lookahead(sequence) if sequence.may_draft else 0) for sequence in ready]

    def plan(self, drafts: Mapping[int, list[int]] | None = None) -> StepPlan:
        """Plans the next step with those of the draft tokens that fit, and counts its chunks as computed."""
        if self.cache.states:
            self.cache.states.begin_step(self.running)
        self._admission.begin_step()
        chunks = sorted(self._fill_step(drafts or {}), key=lambda chunk: chunk.adapter_slot)  # to share LoRA matmuls
        admitted = (Admitted(each.id, each.params, each.token_ids.tobytes()) for each in self._admission.admitted)
        tasks = self._prerequisites.tasks(upcoming := list(self._admission.upcoming()), self.running)
        tasks += (sequence.reading for sequence in self.running if sequence.reading)
        self._load.preemptions += len(self._admission.preempted)
        self._load.deferred = sum(not self._prerequisites.are_met(*each) for each in upcoming)
        finished_ids, self._finished_ids = self._finished_ids, []
        return StepPlan(tuple(chunks), tuple(admitted), tuple(tasks), tuple(finished_ids))

    def commit_tasks(self, plan: StepPlan, results: list[TaskResult]) -> None:
        for task, result in zip(plan.tasks, results, strict=True):
            if not (result and (sequence := self._sequences.get(task.sequence_id))):
                continue
            if isinstance(result, str):
                self._remove(sequence)
                self._updates.append(Update(sequence.id, error=result, input_at_fault=True))
            elif isinstance(result, BlocksRead):
                self._admission.finish_read(sequence, result.missed)
            else:
                self._prerequisites.on_done(task, sequence)

    def _unfinished(self) -> list[Sequence]:
        """The running sequences that have tokens to compute, and their prefix in memory."""
        return [each for each in self.running if each.computed < len(each.token_ids) and not each.reading]

    def _fill_step(self, drafts: Mapping[int, list[int]]) -> list[Chunk]:
        admission, budget = self._admission, self._max_step_tokens
        # A sequence suspected of a crash runs alone. It is always the last one admitted.
        if (self.running and self.running[-1].is_suspect) or admission.admit_suspect():
            return [self._chunk(self.running[-1], budget)]
        while admission.admit(may_preempt=True):
            pass
        unfinished = self._unfinished()
        if alone := self._needs_own_step(unfinished):
            return [self._chunk(alone, budget)]
        prefills = [sequence for sequence in unfinished if sequence.is_prefilling]
        if drafts and not (prefills and self._whole_tiles):  # an image may need all the rows that decoding leaves
            self._add_drafts(drafts, (budget - len(unfinished)) // (2 if prefills else 1))
        chunks = [self._chunk(sequence, budget) for sequence in unfinished if not sequence.is_prefilling]
        budget -= sum(len(chunk.token_ids) for chunk in chunks)
        decodes = len(chunks)
        while budget and prefills:
            prefills.remove(sequence := min(prefills, key=self._turn_order))
            if self._end_within(sequence, budget) > sequence.computed:
                chunks.append(self._chunk(sequence, budget))
                budget -= len(chunks[-1].token_ids)
            while budget and (admitted := admission.admit(may_preempt=False)):
                prefills += [] if admitted.reading else [admitted]
        if len(chunks) > decodes:
            first, self._turns = self._sequences[chunks[decodes].sequence_id], self._turns + 1
            self._last_turns[first.share.tenant] = self._last_turns[first.queue_key] = self._turns
        return chunks

    def _turn_order(self, sequence: Sequence) -> tuple[int, ...]:
        """The sort key for prefills: priority, then round-robin. Priority is periodically ignored, so none starve."""
        priority = sequence.params.priority if (self._turns + 1) % (MAX_OVERTAKES + 1) else 0
        return priority, self._last_turns[sequence.share.tenant], self._last_turns[sequence.queue_key]

    def schedule_ahead(self, plan: StepPlan) -> None:
        """Appends placeholders so the next step can be planned before `plan` is committed. Stops show one step late."""
        for chunk in plan.chunks:
            if chunk.samples and (sequence := self._sequences.get(chunk.sequence_id)) and self._lookahead(sequence) > 0:
                sequence.token_ids.append(UNKNOWN_TOKEN)

    def commit(self, plan: StepPlan, results: list[ChunkResult]) -> Step:
        """Applies a step's results. The returned report also covers everything since the previous report."""
        for chunk, result in zip(plan.chunks, results, strict=True):
            if sequence := self._sequences.get(chunk.sequence_id):
                self._load.prompt_tokens += max(min(chunk.end, sequence.params.prompt_length) - chunk.start, 0)
                self._commit_chunk(sequence, chunk, result)
        step = Step(self._updates, load := self._load)
        load.running, load.cache_usage = len(self.running), self.cache.usage
        self._updates, self._load = [], Load(deferred=load.deferred)
        return step

    def _length_error(self, add: Add) -> str | None:
        if (length := len(add.token_ids)) > self.cache.capacity_tokens:
            return f"The prompt has {length:,} tokens and the KV cache holds {self.cache.capacity_tokens:,}."
        longest = max((tile.end - tile.start for tile in add.params.tiles), default=0)
        if self._whole_tiles and longest > self._max_step_tokens:
            return (
                f"An image has {longest:,} tokens, which this model must take in one step, and max_num_batched_tokens "
                f"is {self._max_step_tokens:,}. Raise that, or make the image smaller with mm_processor_kwargs."
            )
        return None

    def _tokens_left(self, sequence: Sequence) -> int:
        """How many more tokens the sequence may generate. Its last token needs no KV cache slot."""
        return min(sequence.params.max_length, self.cache.capacity_tokens + 1) - len(sequence.token_ids)

    def _lookahead(self, sequence: Sequence) -> int:
        """How many draft or placeholder tokens may be appended, without crossing LongRoPE's switch to long factors."""
        room, to_switch = self._tokens_left(sequence) - 1, self._short_context - len(sequence.token_ids)
        return min(room, to_switch) if to_switch >= 0 else room

    def _identity_at(self, length: int) -> bytes:
        return self._identity + bytes([0 < self._short_context < length])

    def _add_drafts(self, drafts: Mapping[int, list[int]], rows: int) -> None:
        states = self.cache.states
        for sequence, room in self.decoding():
            if (count := min(len(drafts.get(sequence.id, ())), room, rows)) <= 0:
                continue
            sequence.token_ids.extend(drafts[sequence.id][:count])
            if self.cache.grow(sequence) and (not states or states.reserve_for_drafts(sequence, count)):
                sequence.drafted, rows = count, rows - count
            else:
                del sequence.token_ids[-count:]

    def _commit_chunk(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> None:
        start, end = chunk.start, chunk.end
        known, stop_ids = sequence.known_tokens, sequence.params.stop_token_ids
        draft_ids, accepted = sequence.token_ids[known : known + sequence.drafted], 0
        for draft_id, sampled_id in zip(draft_ids, result.token_ids, strict=False):
            if draft_id != sampled_id or sampled_id in stop_ids:
                break
            accepted += 1
        token_ids, scores = result.token_ids[: accepted + 1], result.scores[: accepted + 1]
        del sequence.token_ids[known:]
        sequence.token_ids.extend(token_ids)
        if draft_ids:
            self._load.drafts.append((len(draft_ids), accepted))
        prompt_scores = self._scores.take(sequence, result.prompt_scores)
        update = Update(sequence.id, token_ids, scores, prompt_scores, sequence.cached_tokens or 0)
        update.preemptions, sequence.preemptions = sequence.preemptions, 0
        if result.error and len(token_ids) == accepted:
            self._remove(sequence, tainted=result.has_bad_logits)
            self._updates += [update] * bool(accepted)
            self._updates.append(Update(sequence.id, error=result.error, input_at_fault=not result.has_bad_logits))
            return
        if draft_ids:
            sequence.drafted, sequence.computed = 0, (end := known + accepted)
            self.cache.publish(sequence, known, end)
        self.cache.record(sequence, start, end)
        if self.cache.states and sequence.computed == end:  # else `begin_step` has already committed it
            self.cache.states.commit(sequence)
        has_ended = bool(token_ids) and (token_ids[-1] in stop_ids or self._tokens_left(sequence) <= 0)
        update.pooled, update.finished = result.pooled, has_ended or bool(result.pooled)
        if update.finished:
            self._remove(sequence)
        elif token_ids and len(sequence.token_ids) - 1 == self._short_context:  # LongRoPE switches, so its KV is stale
            if sequence.block_tables:
                self._admission.preempt(sequence)
                self._load.preemptions += 1
            sequence.reset_hashes(self._identity_at(len(sequence.token_ids)))
        elif token_ids and sequence.computed > end:  # the overlapped next step already computes this token
            self.cache.publish(sequence, end, sequence.computed)
        self._updates.append(update)

    def _end_within(self, sequence: Sequence, budget: int) -> int:
        end = min(len(sequence.token_ids), sequence.computed + budget)
        cut = sequence.tiles_within(end, end) if self._whole_tiles else None
        return max(cut[0].start, sequence.computed) if cut else end

    def _needs_own_step(self, unfinished: list[Sequence]) -> Sequence | None:
        """Picks a sequence whose next image needs a step to itself. Such steps alternate with the other sequences'."""
        if not self._whole_tiles:
            return None
        share = self._max_step_tokens - len(unfinished) + 1
        stuck = [sequence for sequence in unfinished if self._end_within(sequence, share) == sequence.computed]
        self._tile_ran_alone = bool(stuck) and (not self._tile_ran_alone or stuck == unfinished)
        return stuck[0] if self._tile_ran_alone else None

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start, end, length = sequence.computed, self._end_within(sequence, budget), len(sequence.token_ids)
        sequence.computed, unscored = end, sequence.unscored
        if self.cache.states:
            self.cache.states.plan(sequence, start, end)
        if end >= sequence.alone_until:
            sequence.alone_until = 0
        if sequence.encoded_tiles:  # the runner drops a tile's features once it is past it
            sequence.encoded_tiles -= {tile.start for tile in sequence.params.tiles if tile.end <= end}
        self.cache.publish(sequence, start, min(end, sequence.known_tokens))
        return Chunk(
            sequence.id,
            start,
            tuple(sequence.token_ids[start:end]),
            tuple(table.tobytes() for table in sequence.block_tables),
            samples=1 + sequence.drafted if end == length else 0,
            scored=(max(start, unscored.start), min(end, unscored.stop)),
            adapter_slot=sequence.adapter_slot,
            is_long=0 < self._short_context < length,
            state_source=sequence.state.source if sequence.state else NO_STATE,
            state_saves=tuple(sequence.state.saves.items()) if sequence.state else (),
        )

    def _remove(self, sequence: Sequence, *, tainted: bool = False) -> None:
        del self._sequences[sequence.id]
        self._finished_ids.append(sequence.id)
        self._admission.remove(sequence, tainted=tainted)
