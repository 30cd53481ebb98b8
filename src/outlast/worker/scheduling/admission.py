"""Admission and preemption: decides which sequences get a batch slot and KV blocks."""

from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse, islice

from outlast.common.fair_queue import FairQueue
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.worker.cache.kv_cache import KvCache, Prefix
from outlast.worker.scheduling.prerequisites import Prerequisites
from outlast.worker.scheduling.prompt_scores import PromptScores
from outlast.worker.sequence import Sequence


class Admission:
    def __init__(
        self, cache: KvCache, prerequisites: Prerequisites, scores: PromptScores, *, slots: int, step_tokens: int
    ) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.admitted: list[Sequence] = []  # in this step
        self.preempted: set[Sequence] = set()  # in this step; they cannot be readmitted until the next
        self._cache, self._prerequisites, self._scores = cache, prerequisites, scores
        self._slots, self._step_tokens = slots, step_tokens
        self._queue: FairQueue[Sequence] = FairQueue()
        self._with_prerequisites: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        self._queue.push(sequence, sequence.share, sequence.params.priority)
        if sequence.params.tiles or sequence.params.adapter or sequence.params.grammar:
            self._with_prerequisites.add(sequence)

    def remove(self, sequence: Sequence, *, tainted: bool = False) -> None:
        self._queue.discard(sequence)
        self._with_prerequisites.discard(sequence)
        if sequence.block_tables:
            self.running.remove(sequence)
            self._cache.release(sequence, tainted=tainted)

    def preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.preempted.add(sequence)
        sequence.preemptions += 1

    def finish_read(self, sequence: Sequence, missed: frozenset[bytes]) -> None:
        """If some of the prefix did not come from disk, the sequence is admitted again, to a shorter one."""
        self._cache.finish_read(sequence, missed)
        if missed:
            self._requeue(sequence)
        elif sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed

    def _requeue(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence)
        self._queue.revoke(sequence)
        sequence.length_class = None

    def begin_step(self) -> None:
        """Allocates running sequences' next blocks. The oldest fits alone and is never preempted, so no livelock."""
        self.preempted.clear()
        self.admitted.clear()
        for sequence in list(self.running):
            while sequence.block_tables and not self._cache.grow(sequence):
                self.preempt(self._queue.weakest_holder())

    def admit_suspect(self) -> Sequence | None:
        """Admits a crash suspect that is first in line. Not after a preemption, or suspects could livelock."""
        first = next(self._queue.candidates(self._slots), None)
        if not first or not first.is_suspect or self.preempted or not (prefix := self._ready_prefix(first)):
            return None
        return first if self._start(first, prefix, may_preempt=True) else None

    def admit(self, *, may_preempt: bool) -> Sequence | None:
        """Admits the first sequence that can start. Others may pass a blocked sequence if they cannot starve it."""
        if len(self.running) >= self._slots and not may_preempt:
            return None
        prefilling = self._prefilling()
        short_of_blocks: Sequence | None = None
        is_adapter_awaited = False  # if so, admit no other LoRA sequence, so that an adapter slot frees up
        for sequence in self._candidates():
            if sequence.is_suspect:
                break
            if (short_of_blocks and not self._may_pass(sequence, short_of_blocks)) or self._waits(sequence, prefilling):
                continue
            if sequence in self.preempted:
                short_of_blocks = short_of_blocks or sequence
            elif (is_adapter_awaited and sequence.params.adapter) or not (prefix := self._ready_prefix(sequence)):
                is_adapter_awaited |= self._prerequisites.lacks_adapter(sequence)
            elif self._start(sequence, prefix, may_preempt=may_preempt):
                return sequence
            else:
                short_of_blocks = short_of_blocks or sequence
        return None

    def upcoming(self) -> Iterator[tuple[Sequence, int]]:
        """The sequences with prerequisites that the next step could admit, each with the end of its cached prefix."""
        if self._with_prerequisites <= self._queue.holders.keys():
            return
        prefilling, tokens = self._prefilling(), Counter[object]()
        for first in self._queue.candidates():
            for sequence in self._queue.call_of(first):
                if not sequence.is_suspect and any(self._shares_next_block(each, sequence) for each in prefilling):
                    break
                self._classify(sequence)
                if tokens[sequence.queue_key] >= self._step_tokens:
                    break
                tokens[sequence.queue_key] += len(sequence.token_ids) - (
                    cached := self._cache.find_prefix(sequence).tokens
                )
                if sequence in self._with_prerequisites:
                    yield sequence, cached

    def _candidates(self) -> Iterator[Sequence]:
        """The first sequence of each call. If it waits for an adapter, also the first one that needs nothing."""
        for first in self._queue.candidates(self._slots):
            yield first
            if self._prerequisites.lacks_adapter(first):
                yield from islice(filterfalse(self._with_prerequisites.__contains__, self._queue.call_of(first)), 1)

    def _prefilling(self) -> list[Sequence]:
        return [each for each in self.running if (each.is_prefilling or each.unscored) and not each.reading]

    def _waits(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Whether the sequence should wait for a running prefill to finish.

        A prefill of the same call or prefix fills the prefix cache for it. Interleaving with a prefill of the same
        API key and a similar length would delay that prefill without finishing this one sooner.
        """
        ahead = [each for each in prefilling if each.is_prefilling and each.params.priority <= sequence.params.priority]
        if any(each.share == sequence.share for each in ahead) or any(
            self._shares_next_block(each, sequence) for each in prefilling
        ):
            sequence.length_class = None
            return True
        self._classify(sequence)
        return any(each.queue_key == sequence.queue_key for each in ahead)

    def _shares_next_block(self, running: Sequence, waiting: Sequence) -> bool:
        if running.params.priority > waiting.params.priority:
            return False
        if running.unscored and waiting.unscored:  # prompt logprobs come a step late: wait only for a long overlap
            position = max(running.scored, waiting.scored) + self._step_tokens // 8
            ends = running.unscored.stop, waiting.unscored.stop
        else:
            position, ends = running.computed, (running.known_tokens, waiting.reusable_blocks * BLOCK_TOKENS)
        block = position // BLOCK_TOKENS
        return block < min(ends) // BLOCK_TOKENS and running.hashes.at(0, block) == waiting.hashes.at(0, block)

    def _classify(self, sequence: Sequence) -> None:
        if sequence.length_class is None:
            self._scores.reuse(sequence)
            sequence.length_class = self._length_class(self._cache.tokens_to_compute(sequence))

    def _length_class(self, tokens: int) -> int:
        """Buckets a prefill by the steps it needs: 0 for one step, 1 for two, 2 for up to four, and so on."""
        return ((tokens - 1) // self._step_tokens).bit_length()

    def _may_pass(self, sequence: Sequence, blocked: Sequence) -> bool:
        """Whether `sequence` is much smaller than `blocked`, and leaves room for it once older sequences finish.

        Sequences that have already passed use up that room, except much longer prompts, which could block all others.
        """
        needed = self._cache.blocks_needed
        if 2 * needed(sequence) > needed(blocked):
            return False
        longest = max(2 * sequence.params.prompt_length, self._step_tokens)
        passed = sum(
            needed(each) for each in self.running if each.id > blocked.id and each.params.prompt_length <= longest
        )
        return passed + needed(sequence) + needed(blocked) <= self._cache.pool.size

    def _ready_prefix(self, sequence: Sequence) -> Prefix | None:
        """Returns the sequence's cached prefix, or None if that or its adapter, grammar or images are not ready."""
        if not self._prerequisites.are_met(sequence, len(sequence.token_ids)):
            return None
        self._scores.reuse(sequence)
        prefix = self._cache.find_prefix(sequence)
        if self._cache.awaits_read(sequence, prefix):
            return None
        return prefix if self._prerequisites.are_met(sequence, prefix.tokens) else None

    def _start(self, sequence: Sequence, prefix: Prefix, *, may_preempt: bool) -> bool:
        victims = self._victims(sequence, prefix) if may_preempt else []
        if len(self.running) - len(victims) >= self._slots:
            return False
        for victim in victims:
            self.preempt(victim)
        if not self._cache.admit(sequence, prefix):
            return False
        self._queue.grant(sequence)
        self._prerequisites.on_admitted(sequence)
        self.admitted.append(sequence)
        self.running.append(sequence)
        sequence.length_class = self._length_class(len(sequence.token_ids) - sequence.computed)
        if sequence.cached_tokens is None and not sequence.reading:
            sequence.cached_tokens = sequence.computed
        return True

    def _victims(self, sequence: Sequence, prefix: Prefix) -> list[Sequence]:
        """The sequences to preempt so that `sequence` can start. Empty unless it may preempt all of them."""
        short, victims = self._cache.blocks_short(sequence, prefix), list[Sequence]()
        offered = self._queue.victims(sequence)
        while short > 0 or len(self.running) - len(victims) >= self._slots:
            victim = next(offered, None)
            if not victim or (short > 0 and self._would_hold_most(sequence, victim)):
                return []
            victims.append(victim)
            short -= self._cache.own_blocks(victim)
        return victims

    def _would_hold_most(self, sequence: Sequence, victim: Sequence) -> bool:
        """Whether the sequence's API key (or its call, if the victim has that key) would hold over half the blocks."""
        depth = 1 + (sequence.share.tenant == victim.share.tenant)
        side = [each for each in (sequence, *self.running) if each.share[:depth] == sequence.share[:depth]]
        return 2 * sum(map(self._cache.blocks_needed, side)) > self._cache.pool.size
