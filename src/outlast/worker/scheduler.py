"""Decides what each step computes. Plain data in, a plan out: no tensors, no I/O and no clock.

A step has a budget of tokens. Each decoding sequence gets one, and the prefills take turns with the rest.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from outlast.backends.protocol import DrawFailure
from outlast.common.fair_queue import MAX_OVERTAKES
from outlast.common.messages import Abort, Add, Commands, Load, Step, Update
from outlast.common.rules import Score
from outlast.common.share import Share
from outlast.common.sizes import ceil_div
from outlast.worker.admission import Admission, Supplies
from outlast.worker.block_hashes import BlockHashes
from outlast.worker.drafts import Drafter, look_up
from outlast.worker.kv_cache import KvCache
from outlast.worker.prompt_scores import PromptScores
from outlast.worker.sequence import UNKNOWN_TOKEN, Sequence


class Chunk(NamedTuple):
    """Positions [start, end) of a sequence. One that reaches the last token draws the next."""

    sequence: Sequence
    start: int
    end: int

    @property
    def positions_to_draw(self) -> range:
        """The last known token and each guess are followed by a draw."""
        draws = 1 + self.sequence.drafted if self.end == len(self.sequence.token_ids) else 0
        return range(self.end - draws, self.end)

    @property
    def positions_to_score(self) -> range:
        unscored = self.sequence.unscored
        return range(max(self.start, unscored.start), min(self.end, unscored.stop))


@dataclass(slots=True)
class ChunkResult:
    token_ids: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    failure: DrawFailure | None = None  # of the draw that would have followed these tokens


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        supplies: Supplies,
        *,
        max_sequences: int,
        max_step_tokens: int,
        speculative_rows: int = 0,
        drafter: Drafter = look_up,
        whole_tiles: bool = False,
        identity: bytes = b"",
        short_context: int = 0,
    ) -> None:
        """A step in which all sequences decode is filled up to `speculative_rows` with guesses.

        With `whole_tiles`, no chunk ends within a picture. Block hashes carry the model's `identity`. A sequence that
        grows past `short_context` gets other rotary factors, and is computed again.
        """
        self._speculative_rows, self._drafter = min(speculative_rows, max_step_tokens), drafter
        self.cache, self._scores = cache, PromptScores()
        slots = min(max_sequences, max_step_tokens, cache.states.most_sequences if cache.states else 1 << 30)
        self._admission = Admission(
            cache, supplies, self._scores, slots=slots, step_tokens=max_step_tokens, refuse=self._refuse
        )
        self.running = self._admission.running
        self._max_step_tokens, self._whole_tiles = max_step_tokens, whole_tiles
        self._identity, self._short_context = identity, short_context
        self._tile_ran_alone = False
        self._turns = 0
        self._last_turns: Counter[object] = Counter()  # by tenant, and by `Sequence.turn`
        self._sequences: dict[int, Sequence] = {}
        self._latest_hashes: LRUCache[Share, BlockHashes] = LRUCache(8)  # of recent calls
        self._updates: list[Update] = []
        self._load = Load()

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    @property
    def has_suspects(self) -> bool:
        return any(sequence.is_suspect for sequence in self._sequences.values())

    def obey(self, commands: Commands) -> None:
        replayed, fresh = list[Sequence](), list[Sequence]()
        for command in commands:
            if isinstance(command, Abort):
                if sequence := self._sequences.get(command.sequence_id):
                    self._remove(sequence)
            elif error := self._refusal(command):
                self._updates.append(Update(command.sequence_id, error=error, input_at_fault=True))
            else:
                length = len(command.token_ids)
                sequence = self._sequences[command.sequence_id] = Sequence(command, self._identity_at(length))
                if sibling := self._latest_hashes.get(command.share):
                    sequence.hashes.inherit(sibling)
                sequence.hashes.first(0, sequence.reusable_blocks)
                self._latest_hashes[command.share] = sequence.hashes
                (replayed if length > command.rules.prompt_length or sequence.is_suspect else fresh).append(sequence)
        # Least work first: those whose blocks survived claim them before anybody can evict them.
        for sequence in filter(self._holds, sorted(replayed, key=self.cache.tokens_to_compute) + fresh):
            self._admission.add(sequence)

    def plan(self) -> list[Chunk]:
        """Counts its chunks as computed. Empty when there is nothing to do but gather supplies."""
        if self.cache.states:
            self.cache.states.begin_step(self.running)
        self._admission.begin_step()
        chunks = self._fill_step()
        self._load.preemptions += len(self._admission.preempted)
        return sorted(chunks, key=lambda chunk: chunk.sequence.adapter_slot)  # neighbours share an adapter's products

    def _fill_step(self) -> list[Chunk]:
        admission, budget = self._admission, self._max_step_tokens
        # A suspect has the step to itself. It is always the latest admitted.
        if (self.running and self.running[-1].is_suspect) or admission.admit_suspect():
            return [self._chunk(self.running[-1], budget)]
        while admission.admit(may_preempt=True):
            pass
        unfinished = [sequence for sequence in self.running if sequence.computed < len(sequence.token_ids)]
        if alone := self._crowded_out(unfinished):
            return [self._chunk(alone, budget)]
        self._draft()
        prefills = [sequence for sequence in unfinished if sequence.is_prefilling]
        chunks = [self._chunk(sequence, budget) for sequence in unfinished if not sequence.is_prefilling]
        budget -= sum(end - start for _, start, end in chunks)
        decodes = len(chunks)
        while budget and prefills:
            prefills.remove(sequence := min(prefills, key=self._turn_order))
            if self._end_within(sequence, budget) > sequence.computed:
                chunks.append(self._chunk(sequence, budget))
                budget -= chunks[-1].end - chunks[-1].start
            while budget and (admitted := admission.admit(may_preempt=False)):
                prefills.append(admitted)
        if len(chunks) > decodes:
            first, self._turns = chunks[decodes].sequence, self._turns + 1
            self._last_turns[first.share.tenant] = self._last_turns[first.turn] = self._turns
        return chunks

    def _turn_order(self, sequence: Sequence) -> tuple[int, ...]:
        """The most urgent goes first, but now and then anyone does. Then whoever went first least recently."""
        priority = sequence.rules.priority if (self._turns + 1) % (MAX_OVERTAKES + 1) else 0
        return priority, self._last_turns[sequence.share.tenant], self._last_turns[sequence.turn]

    def look_past(self, chunks: list[Chunk]) -> None:
        """Lets one more step be planned before this one is committed. A stop token is then seen one step late."""
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.positions_to_draw and self._holds(sequence) and self._lookahead(sequence) > 0:
                sequence.token_ids.append(UNKNOWN_TOKEN)

    def commit(self, chunks: list[Chunk], results: list[ChunkResult]) -> Step:
        """Takes a step's results. The report also covers all that has happened since the last one."""
        for chunk, result in zip(chunks, results, strict=True):
            if self._holds(chunk.sequence):
                self._take(chunk, result)
        step = Step(self._updates, load := self._load)
        load.running, load.cache_usage = len(self.running), self.cache.usage
        load.deferred = len(self._admission.deferred)
        load.prompt_tokens = sum(max(min(end, each.rules.prompt_length) - start, 0) for each, start, end in chunks)
        self._updates, self._load = [], Load()
        return step

    def _refusal(self, add: Add) -> str | None:
        if (length := len(add.token_ids)) > self.cache.capacity_tokens:
            return f"The prompt has {length:,} tokens and the KV cache holds {self.cache.capacity_tokens:,}."
        longest = max((tile.end - tile.start for tile in add.rules.tiles), default=0)
        if self._whole_tiles and longest > self._max_step_tokens:
            return (
                f"An image has {longest:,} tokens, which this model must take in one step, and max_num_batched_tokens "
                f"is {self._max_step_tokens:,}. Raise that, or make the image smaller with mm_processor_kwargs."
            )
        return None

    def _holds(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.id) is sequence

    def _room(self, sequence: Sequence) -> int:
        """The tokens that it may still get. The last one takes no place in the cache."""
        return min(sequence.rules.max_length, self.cache.capacity_tokens + 1) - len(sequence.token_ids)

    def _lookahead(self, sequence: Sequence) -> int:
        """The unconfirmed tokens that may follow its known ones. None may change its rotary factors."""
        room, to_switch = self._room(sequence) - 1, self._short_context - len(sequence.token_ids)
        return min(room, to_switch) if to_switch >= 0 else room

    def _identity_at(self, length: int) -> bytes:
        return self._identity + bytes([0 < self._short_context < length])

    def _draft(self) -> None:
        spare = self._speculative_rows - len(self.running)
        if spare <= 0 or any(each.computed != len(each.token_ids) - 1 for each in self.running):
            return
        for at, sequence in enumerate(self.running):
            share = min(ceil_div(spare, len(self.running) - at), self._lookahead(sequence))
            if share > 0 and not sequence.matcher and (guesses := self._drafter(sequence.token_ids, share)):
                sequence.token_ids.extend(guesses)
                states = self.cache.states
                if self.cache.grow(sequence) and (not states or states.reserve_for_guesses(sequence, len(guesses))):
                    sequence.drafted, spare = len(guesses), spare - len(guesses)
                else:
                    del sequence.token_ids[-len(guesses) :]

    def _take(self, chunk: Chunk, result: ChunkResult) -> None:
        sequence, start, end = chunk
        known, stop_ids = sequence.known_tokens, sequence.rules.stop_token_ids
        guesses, right = sequence.token_ids[known : known + sequence.drafted], 0
        for guess, drawn in zip(guesses, result.token_ids, strict=False):
            if guess != drawn or drawn in stop_ids:
                break
            right += 1
        token_ids, scores = result.token_ids[: right + 1], result.scores[: right + 1]
        del sequence.token_ids[known:]
        sequence.token_ids.extend(token_ids)
        self._load.drafts += bool(guesses)
        self._load.drafted_tokens += len(guesses)
        self._load.accepted_tokens += right
        prompt_scores = self._scores.take(sequence, result.prompt_scores)
        update = Update(sequence.id, token_ids, scores, prompt_scores, sequence.cached_tokens or 0)
        update.preemptions, sequence.preemptions = sequence.preemptions, 0
        if (failure := result.failure) and len(token_ids) == right:
            tainted = failure is DrawFailure.NON_FINITE_LOGITS
            self._remove(sequence, tainted=tainted)
            self._updates += [update] * bool(right)
            error = (sequence.matcher and sequence.matcher.error) or failure.value
            self._updates.append(Update(sequence.id, error=error, input_at_fault=not tainted))
            return
        if guesses:
            sequence.drafted, sequence.computed = 0, (end := known + right)
            self.cache.publish(sequence, known, end)
        self.cache.record(sequence, start, end)
        if self.cache.states and sequence.computed == end:  # otherwise that was done before the next step's plan
            self.cache.states.settle(sequence)
        update.finished = bool(token_ids) and (token_ids[-1] in stop_ids or self._room(sequence) <= 0)
        if update.finished:
            self._remove(sequence)
        elif token_ids and len(sequence.token_ids) - 1 == self._short_context:  # its cached keys are of no more use
            if sequence.block_tables:
                self._admission.preempt(sequence)
            sequence.root_hashes_at(self._identity_at(len(sequence.token_ids)))
        elif token_ids and sequence.computed > end:  # the next step is computing it already
            self.cache.publish(sequence, end, sequence.computed)
        self._updates.append(update)

    def _end_within(self, sequence: Sequence, budget: int) -> int:
        end = min(len(sequence.token_ids), sequence.computed + budget)
        cut = sequence.tiles_within(end, end) if self._whole_tiles else None
        return max(cut[0].start, sequence.computed) if cut else end

    def _crowded_out(self, unfinished: list[Sequence]) -> Sequence | None:
        """One whose next picture does not fit into a step beside the others. They take turns with it."""
        if not self._whole_tiles:
            return None
        share = self._max_step_tokens - len(unfinished) + 1
        stuck = [sequence for sequence in unfinished if self._end_within(sequence, share) == sequence.computed]
        self._tile_ran_alone = bool(stuck) and (not self._tile_ran_alone or stuck == unfinished)
        return stuck[0] if self._tile_ran_alone else None

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        chunk = Chunk(sequence, sequence.computed, self._end_within(sequence, budget))
        sequence.computed = chunk.end
        if self.cache.states:
            self.cache.states.plan(sequence, chunk.start, chunk.end)
        if chunk.end >= sequence.alone_until:
            sequence.alone_until = 0
        self.cache.publish(sequence, chunk.start, min(chunk.end, sequence.known_tokens))
        return chunk

    def _refuse(self, sequence: Sequence, error: str) -> None:
        self._remove(sequence)
        self._updates.append(Update(sequence.id, error=error, input_at_fault=True))

    def _remove(self, sequence: Sequence, *, tainted: bool = False) -> None:
        del self._sequences[sequence.id]
        self._admission.remove(sequence, tainted=tainted)
