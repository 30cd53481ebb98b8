"""A model whose next token depends on every cache slot that it reads, and a worker around it."""

from collections import Counter, defaultdict, deque

import numpy as np

from outlast.backends.protocol import RECORD_BYTES, DrawFailure, LastingMemory
from outlast.common.cache_geometry import CacheGeometry
from outlast.common.messages import BLOCK_TOKENS
from outlast.common.progress import Span
from outlast.common.rules import Score
from outlast.worker import draws
from outlast.worker.block_pool import BlockPool
from outlast.worker.kv_cache import KvCache
from outlast.worker.ledger import MemoryLedger
from outlast.worker.scheduler import ChunkResult, Scheduler
from outlast.worker.sequence import UNKNOWN_TOKEN
from outlast.worker.states import States
from outlast.worker.stepper import Stepper

VOCAB_SIZE = 26
EOS, CRASHES, HANGS, GIVES_NAN = 0, 100, 101, 102  # the last three appear in prompts only


class Letters:
    eos_token_id, special_ids = EOS, frozenset([EOS])

    def token_bytes(self, token_id):
        return bytes([97 + token_id])


def entry(previous, token_id):
    """A cache slot's value. As in a real model, it depends on the whole prefix."""
    return hash((previous, token_id))


def entries(token_ids):
    values = [0]
    for token_id in token_ids:
        values.append(entry(values[-1], token_id))
    return values[1:]


def predict(values, uniform=0.0):
    return hash((*values, uniform)) % VOCAB_SIZE


def logprob(value, token_id):
    return float(entry(value, token_id) % 997)


def new_memory(blocks, values=BLOCK_TOKENS):
    return LastingMemory(np.zeros((blocks, 8 * values), np.uint8), np.zeros((blocks, RECORD_BYTES), np.uint8))


class SlowSupplies:
    """Some sequences need a few turns, as if a tower ran for them."""

    def __init__(self):
        self.turns, self.is_busy = Counter(), False

    def begin_step(self):
        self.is_busy = False

    def are_needed(self, sequence):
        return sequence.id % 4 == 0

    def gather(self, sequence, start, running):
        self.turns[sequence.id] += 1
        self.is_busy = self.are_needed(sequence) and self.turns[sequence.id] < 3
        return not self.is_busy


class Fault(Exception):
    pass


class FakeWorker:
    """One that overlaps its steps is like a GPU's: it inherits no blocks, and learns of a fault only when it waits."""

    def __init__(self, config, windows, memory, state_memory, *, overlaps, whole_tiles, strike):
        self.states, self.whole_tiles = None, whole_tiles
        if state_memory:
            self.state_slots = state_memory.blocks.view(np.int64)
            self.states = States(BlockPool(len(self.state_slots), None if overlaps else MemoryLedger(state_memory)), 32)
        self.slots, self.windows = memory.blocks.view(np.int64), windows
        self.pool = BlockPool(len(memory.blocks), None if overlaps else MemoryLedger(memory))
        self.geometry, self.supplies = CacheGeometry(windows, config.max_step_tokens), SlowSupplies()
        self.scheduler = Scheduler(
            KvCache(self.pool, self.geometry, self.states),
            self.supplies,
            max_sequences=config.max_sequences,
            max_step_tokens=config.max_step_tokens,
            speculative_rows=8 if config.speculates and not overlaps else 0,
            drafter=self.guess,
            whole_tiles=whole_tiles,
        )
        self.config, self.strike = config, strike
        self.inbox, self.outbox = deque(), deque()
        self.stepper = Stepper(self.scheduler, self, overlaps=overlaps, note=self.note, send=self.outbox.append)
        self.counter, self.frozen_by, self.in_hand = 0, None, []
        self.computed, self.sampled, self.drawn = [], [], {}
        self.forward_fault = self.sampled_fault = None
        self.marks = Counter()

    def guess(self, token_ids, most):
        """Mostly right."""
        [sequence] = (each for each in self.scheduler.running if each.token_ids is token_ids)
        values, guesses = entries(token_ids), []
        for _ in range(values[-1] % (most + 1)):
            token_id = predict(values, draws.uniform(sequence.rules.seed, len(values)))
            guesses.append(token_id if values[-1] % 5 else 1)
            values.append(entry(values[-1], guesses[-1]))
        return guesses

    def note(self, spans):
        self.in_hand = [Span(*span) for span in spans]

    def step(self):
        """Says whether anything was computed."""
        while self.inbox:
            self.scheduler.obey(self.inbox.popleft())
        before, was_landing = self.computed, self.stepper._flight
        self.oldest = self.scheduler.running[:1]
        self.stepper.step()
        worked = self.computed is not before
        assert worked or was_landing or self.scheduler.is_idle or self.supplies.is_busy, "work waits and nothing runs"
        self.check()
        return worked

    def forward(self, chunks):
        running = self.scheduler.running
        assert all(running[0] is each or not self.scheduler._holds(each) for each in self.oldest), "oldest preempted"
        assert all(end > start for _, start, end in chunks), "a chunk is empty"
        assert sum(end - start for _, start, end in chunks) <= self.config.max_step_tokens
        assert len(running) <= self.config.max_sequences
        assert not (self.whole_tiles and any(each.tiles_within(end, end) for each, _, end in chunks)), "a tile was cut"
        if self.states:  # the kernels take sequences in any order
            sources = [each.state.source for each, _, _ in chunks]
            for (sequence, _, end), source in zip(chunks, sources, strict=True):
                for position, slot in sequence.state.saves.items():
                    assert sources.count(slot) == (slot == source and position == end), "a source is overwritten"
        self.marks["overlap"] += any(UNKNOWN_TOKEN in sequence.token_ids for sequence, _, _ in chunks)
        self.marks["window freed"] += any(-1 in table for chunk in chunks for table in chunk.sequence.block_tables)
        self.forward_fault, reached = (None, 0) if self.sampled_fault else self.strike(chunks)
        self.computed = [(chunk, self.compute(chunk)) for chunk in chunks[:reached]]

    def compute(self, chunk):
        sequence, start, end = chunk
        token_ids = [self.drawn[sequence.id] if token == UNKNOWN_TOKEN else token for token in sequence.token_ids]
        truth, groups = entries(token_ids[:start]), []
        for group, (window, table) in enumerate(zip(self.windows, sequence.block_tables, strict=True)):
            unseen = max(start + 1 - window, 0) if window else 0
            assert min(table[unseen // BLOCK_TOKENS :]) >= 0, "a block was freed while it was in sight"
            values = truth[:unseen] + (self.slots[table].ravel()[unseen:start] ^ group).tolist()
            for position in range(start, end):
                values.append(entry(values[-1] if values else 0, token_ids[position]))
                self.slots[table[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = values[-1] ^ group
            groups.append(values)
        return self.recur(chunk, token_ids, groups) if self.states else groups[hash((sequence.id, end)) % len(groups)]

    def recur(self, chunk, token_ids, groups):
        sequence, start, end = chunk
        source, values = sequence.state.source, groups[hash((sequence.id, end)) % len(groups)]
        self.marks["resumed from a snapshot"] += start > 0 and source != sequence.state.own
        state = 0 if source < 0 else int(self.state_slots[source, -1] ^ self.state_slots[source, 0])
        for position in range(start, end):
            state = entry(state, token_ids[position])
            values[position] += state != values[position]
            if (slot := sequence.state.saves.get(position + 1)) is not None:
                self.state_slots[slot] = 0, 0, 0, 0, 0, state
        return values

    def sample(self):
        self.sampled, self.drawn, self.sampled_fault = [], defaultdict(int), self.forward_fault
        for chunk, values in self.computed:
            sequence = chunk.sequence
            scores = [
                Score(logprob(values[at], sequence.token_ids[at + 1]), 1, [], []) for at in chunk.positions_to_score
            ]
            assert UNKNOWN_TOKEN not in sequence.token_ids, "a draw would not see all of its history"
            self.sampled.append(result := ChunkResult(prompt_scores=scores))
            for at in chunk.positions_to_draw:
                if GIVES_NAN in sequence.token_ids:
                    result.failure = DrawFailure.NON_FINITE_LOGITS
                    break
                self.drawn[sequence.id] = predict(values[: at + 1], draws.next_token(sequence, at).uniform)
                result.token_ids.append(self.drawn[sequence.id])

    def collect(self):
        if fault := self.sampled_fault or self.forward_fault:
            raise Fault(fault)
        return self.sampled

    def check(self):
        self.pool.check(table for sequence in self.scheduler.running for table in sequence.block_tables)
        if self.states:
            self.states.pool.check(sequence.state.held() for sequence in self.scheduler.running)
        for sequence in self.scheduler.running:
            held = sum(block >= 0 for table in sequence.block_tables for block in table)
            with_guesses = len(sequence.token_ids) + 7 * self.config.speculates
            assert held <= self.geometry.blocks_needed(with_guesses), "blocks behind a window were kept"
