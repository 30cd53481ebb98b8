"""Decides what each step computes. Plain data in, a plan out: no tensors, no I/O and no clock.

There is no prefill phase and no decode phase. A step spends a budget of tokens on whatever is not yet computed.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from outlast.backends.protocol import DrawFailure
from outlast.common.errors import InvalidInputError
from outlast.common.messages import Abort, Add, Commands, Load, Step, Update
from outlast.common.rules import Score
from outlast.common.sizes import ceil_div
from outlast.worker.drafts import Drafter, look_up
from outlast.worker.kv_cache import KvCache
from outlast.worker.sequence import UNKNOWN_TOKEN, Sequence
from outlast.worker.waiting_line import WaitingLine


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


class Supplies(Protocol):
    """What a sequence needs before it can run, beside its blocks: its adapter, grammar and pictures' features."""

    def begin_step(self) -> None: ...

    def are_needed(self, sequence: Sequence) -> bool: ...

    def gather(self, sequence: Sequence, start: int, running: list[Sequence]) -> bool:
        """For its tokens from `start` on. False asks for a later turn, and an InvalidInputError fails it."""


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
    ) -> None:
        """A step in which all sequences decode is filled up to `speculative_rows` with guesses.

        With `whole_tiles`, no chunk ends within a picture.
        """
        self._speculative_rows, self._drafter = min(speculative_rows, max_step_tokens), drafter
        self.cache, self._supplies = cache, supplies
        self.running: list[Sequence] = []  # oldest first
        self._max_running = min(
            max_sequences, max_step_tokens, cache.states.most_sequences if cache.states else 1 << 30
        )
        self._max_step_tokens, self._whole_tiles = max_step_tokens, whole_tiles
        self._tile_ran_alone = False
        self._sequences: dict[int, Sequence] = {}
        self._waiting = WaitingLine(supplies.are_needed)
        self._updates: list[Update] = []
        self._load = Load()

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    @property
    def has_suspects(self) -> bool:
        return any(sequence.is_suspect for sequence in self.running[-1:]) or self._waiting.has_suspects

    def obey(self, commands: Commands) -> None:
        replayed = []
        for command in commands:
            if isinstance(command, Abort):
                if sequence := self._sequences.get(command.sequence_id):
                    self._remove(sequence)
                continue
            length = len(command.token_ids)
            if error := self._refusal(command):
                self._updates.append(Update(command.sequence_id, error=error, input_at_fault=True))
                continue
            sequence = self._sequences[command.sequence_id] = Sequence(command)
            if length > command.rules.prompt_length or sequence.is_suspect:
                replayed.append(sequence)
            else:
                self._waiting.add_fresh(sequence)
        # Least work first: those whose blocks survived claim them before anybody can evict them.
        self._waiting.add_replayed(sorted(replayed, key=self.cache.tokens_to_compute))

    def plan(self) -> list[Chunk]:
        """Counts its chunks as computed. Empty when there is nothing to do but gather supplies."""
        self._supplies.begin_step()
        if self.cache.states:
            self.cache.states.begin_step(self.running)
        preemptions = self._load.preemptions
        self._make_room()
        may_admit = self._load.preemptions == preemptions  # or a victim could take every step, and never get further
        unfinished = [sequence for sequence in self.running if sequence.computed < len(sequence.token_ids)]
        if alone := self._suspect(may_admit=may_admit) or self._crowded_out(unfinished):
            return [self._chunk(alone, self._max_step_tokens)]
        self._draft()
        chunks: list[Chunk] = []
        budget = self._max_step_tokens
        for at, sequence in enumerate(unfinished, 1):
            # A prompt leaves one token of the budget for each sequence behind it.
            if self._end_within(sequence, share := budget - (len(unfinished) - at)) > sequence.computed:
                chunks.append(self._chunk(sequence, share))
                budget -= chunks[-1].end - chunks[-1].start
        while budget and may_admit and (admitted := self._admit(suspects=False)):
            if self._end_within(admitted, budget) == admitted.computed:
                break
            chunks.append(self._chunk(admitted, budget))
            budget -= chunks[-1].end - chunks[-1].start
        return sorted(chunks, key=lambda chunk: chunk.sequence.adapter_slot)  # neighbours share an adapter's products

    def look_past(self, chunks: list[Chunk]) -> None:
        """Lets one more step be planned before this one is committed. A stop token is then seen one step late."""
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.positions_to_draw and self._holds(sequence) and self._room(sequence) > 1:
                sequence.token_ids.append(UNKNOWN_TOKEN)

    def commit(self, chunks: list[Chunk], results: list[ChunkResult]) -> Step:
        """Takes a step's results. The report also covers all that has happened since the last one."""
        for chunk, result in zip(chunks, results, strict=True):
            if self._holds(chunk.sequence):
                self._take(chunk, result)
        step = Step(self._updates, load := self._load)
        load.running, load.cache_usage = len(self.running), self.cache.usage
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

    def _draft(self) -> None:
        spare = self._speculative_rows - len(self.running)
        if spare <= 0 or any(each.computed != len(each.token_ids) - 1 for each in self.running):
            return
        for at, sequence in enumerate(self.running):
            share = min(ceil_div(spare, len(self.running) - at), self._room(sequence) - 1)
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
        self._load.drafted_tokens += len(guesses)
        self._load.accepted_tokens += right
        update = Update(sequence.id, token_ids, scores, result.prompt_scores, sequence.cached_tokens or 0)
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
        sequence.scored += len(result.prompt_scores)
        update.finished = bool(token_ids) and (token_ids[-1] in stop_ids or self._room(sequence) <= 0)
        if update.finished:
            self._remove(sequence)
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

    def _suspect(self, *, may_admit: bool) -> Sequence | None:
        """The sequence that must have this step to itself. It is always the latest admitted."""
        if self.running and self.running[-1].is_suspect:
            return self.running[-1]
        return self._admit(suspects=True) if may_admit else None

    def _admit(self, *, suspects: bool) -> Sequence | None:
        if len(self.running) >= self._max_running or not self._waiting:
            return None
        sequence = self._waiting.first()
        if sequence.is_suspect != suspects:
            return None
        prefix = self.cache.find_prefix(sequence)
        try:
            is_supplied = self._supplies.gather(sequence, prefix.tokens, self.running)
        except InvalidInputError as error:
            self._remove(sequence)
            self._updates.append(Update(sequence.id, error=str(error), input_at_fault=True))
            return None
        if not is_supplied:
            if suspects or not (ready := self._waiting.first_ready()):
                return None
            sequence, prefix = ready, self.cache.find_prefix(ready)
        if not self.cache.admit(sequence, prefix):
            return None
        self._waiting.remove(sequence)
        self.running.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return sequence

    def _make_room(self) -> None:
        """The oldest is never preempted and always fits the pool alone, so there is no livelock."""
        for sequence in list(self.running):
            while sequence.block_tables and not self.cache.grow(sequence):
                victim = max(reversed(self.running[1:]), key=lambda candidate: candidate.rules.priority)
                self.running.remove(victim)
                self.cache.release(victim)
                self._waiting.add_preempted(victim)
                self._load.preemptions += 1

    def _remove(self, sequence: Sequence, *, tainted: bool = False) -> None:
        del self._sequences[sequence.id]
        if sequence.block_tables:
            self.running.remove(sequence)
            self.cache.release(sequence, tainted=tainted)
        else:
            self._waiting.remove(sequence)
