"""A model whose next token depends on every cache slot that it reads, and a worker around it."""

from collections import deque

import numpy as np

from outlast.backends.protocol import RECORD_BYTES, DrawFailure, LastingMemory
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


class FakeWorker:
    def __init__(self, config, memories):
        self.slots = [memory.blocks.view(np.int64) for memory in memories]
        self.pools = [BlockPool(len(memory.blocks), MemoryLedger(memory)) for memory in memories]
        self.scheduler = Scheduler(
            KvCache(self.pools), max_sequences=config.max_sequences, max_step_tokens=config.max_step_tokens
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
        assert bool(chunks) != self.scheduler.is_idle, "work is waiting and nothing runs"
        assert self.scheduler.running[: len(oldest)] == oldest, "the oldest sequence was preempted"
        assert all(end > start for _, start, end in chunks), "a chunk is empty"
        assert sum(end - start for _, start, end in chunks) <= self.config.max_step_tokens
        assert len(self.scheduler.running) <= self.config.max_sequences
        return chunks

    def compute(self, chunk):
        sequence, start, end = chunk
        groups = []
        for slots, table in zip(self.slots, sequence.block_tables, strict=True):
            values = slots[table].ravel()[:start].tolist()
            for position in range(start, end):
                values.append(entry(values[-1] if values else 0, sequence.token_ids[position]))
                slots[table[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = values[-1]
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
        for group, pool in enumerate(self.pools):
            pool.check(sequence.block_tables[group] for sequence in self.scheduler.running)
