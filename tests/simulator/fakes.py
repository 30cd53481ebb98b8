"""A model whose next token depends on every cache slot that it reads, and a worker around it."""

from collections import Counter, deque

import numpy as np

from outlast.backends.protocol import RECORD_BYTES, DrawFailure, LastingMemory
from outlast.common.cache_geometry import CacheGeometry
from outlast.common.messages import BLOCK_TOKENS, Score
from outlast.worker import draws
from outlast.worker.block_pool import BlockPool
from outlast.worker.kv_cache import KvCache
from outlast.worker.ledger import MemoryLedger
from outlast.worker.scheduler import ChunkResult, Scheduler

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


def new_memory(blocks):
    return LastingMemory(np.zeros((blocks, 8 * BLOCK_TOKENS), np.uint8), np.zeros((blocks, RECORD_BYTES), np.uint8))


class SlowSupplies:
    """Some sequences need a few turns, as if a tower ran for them."""

    def __init__(self):
        self.turns, self.is_busy = Counter(), False

    def begin_step(self):
        self.is_busy = False

    def gather(self, sequence, start, running):
        self.turns[sequence.id] += 1
        self.is_busy = sequence.id % 4 == 0 and self.turns[sequence.id] < 3
        return not self.is_busy


class FakeWorker:
    def __init__(self, config, windows, memory):
        self.slots, self.windows = memory.blocks.view(np.int64), windows
        self.pool, self.supplies = BlockPool(len(memory.blocks), MemoryLedger(memory)), SlowSupplies()
        self.geometry = CacheGeometry(windows, config.max_step_tokens)
        self.scheduler = Scheduler(
            KvCache(self.pool, self.geometry),
            self.supplies,
            max_sequences=config.max_sequences,
            max_step_tokens=config.max_step_tokens,
        )
        self.config = config
        self.inbox, self.outbox = deque(), deque()
        self.counter = 0
        self.frozen_by = None

    def plan(self):
        while self.inbox:
            self.scheduler.obey(self.inbox.popleft())
        oldest = self.scheduler.running[:1]
        chunks = self.scheduler.plan()
        assert chunks or self.scheduler.is_idle or self.supplies.is_busy, "work is waiting and nothing runs"
        assert self.scheduler.running[: len(oldest)] == oldest, "the oldest sequence was preempted"
        assert all(end > start for _, start, end in chunks), "a chunk is empty"
        assert sum(end - start for _, start, end in chunks) <= self.config.max_step_tokens
        assert len(self.scheduler.running) <= self.config.max_sequences
        return chunks

    def compute(self, chunk):
        sequence, start, end = chunk
        truth, groups = entries(sequence.token_ids[:start]), []
        for group, (window, table) in enumerate(zip(self.windows, sequence.block_tables, strict=True)):
            unseen = max(start + 1 - window, 0) if window else 0
            assert min(table[unseen // BLOCK_TOKENS :]) >= 0, "a block was freed while it was in sight"
            values = truth[:unseen] + (self.slots[table].ravel()[unseen:start] ^ group).tolist()
            for position in range(start, end):
                values.append(entry(values[-1] if values else 0, sequence.token_ids[position]))
                self.slots[table[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = values[-1] ^ group
            groups.append(values)
        values = groups[hash((sequence.id, end)) % len(groups)]
        result = ChunkResult(
            prompt_scores=[Score(float(values[at] % 997), 1, [], []) for at in chunk.positions_to_score]
        )
        if chunk.draws:
            result.token_ids = [predict(values, draws.next_token(sequence).uniform)]
            if GIVES_NAN in sequence.token_ids:
                result.failure = DrawFailure.NON_FINITE_LOGITS
        return result

    def check(self):
        self.pool.check(table for sequence in self.scheduler.running for table in sequence.block_tables)
        for sequence in self.scheduler.running:
            held = sum(block >= 0 for table in sequence.block_tables for block in table)
            assert held <= self.geometry.blocks_needed(len(sequence.token_ids)), "blocks behind a window were kept"
