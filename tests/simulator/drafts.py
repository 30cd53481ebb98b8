"""A draft model that checks every cache slot that it reads, and is usually right about the fake target."""

import random
from array import array

import numpy as np
from msgspec.structs import replace

from outlast.common.cache_geometry import CacheGeometry
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.sequence_params import Score
from outlast.worker.cache.block_index import BlockIndex
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.kv_cache import KvCache
from outlast.worker.cache.states import States
from outlast.worker.speculation.draft_model import DraftModel
from outlast.worker.speculation.speculator import Speculator
from tests.simulator.fakes import VOCAB_SIZE, check_pool, entries, entry, new_memory, predict


class FakeDraft:
    """Holds the memory that outlives each worker."""

    def __init__(self, seed, config):
        self.rng = rng = random.Random(seed)
        self.config = replace(config, max_model_len=rng.choice([112, 1000]), max_sequences=2, max_step_tokens=40)
        self.windows = rng.choice([(0,), (0, 9)])
        self.memory, self.state_memory = new_memory(rng.choice([6, 30])), rng.choice([None, new_memory(9, 6)])
        self.now = 0.0

    def clock(self):
        self.now += 1e-6
        return self.now

    def new_speculator(self, marks):
        self.marks, self.states = marks, None
        if self.state_memory:
            self.states = States(BlockPool(len(self.state_memory.blocks), BlockIndex(self.state_memory)), 32)
        self.pool = BlockPool(len(self.memory.blocks), BlockIndex(self.memory))
        self.inherited = set(self.pool._unverified)
        cache = KvCache(self.pool, CacheGeometry(self.windows, self.config.max_step_tokens), self.states)
        self.model = DraftModel(self.compute, cache, self.config, b"", (VOCAB_SIZE, VOCAB_SIZE))
        speculator = Speculator(lambda sequence_id: None, self.model, max_rows=8, clock=self.clock)
        speculator._policy.is_pass_worthwhile = lambda sequences, chances: any(chances) and self.rng.random() < 0.8
        return speculator

    def compute(self, chunks, rows, wanted):
        views = self.model._views
        check_pool(self.pool, (table for view in views.values() for table in view.sequence.block_tables))
        if self.states:
            check_pool(self.states.pool, ([*view.sequence.state.held(), view.scratch] for view in views.values()))
        ends = np.cumsum([len(chunk.token_ids) for chunk in chunks]) - 1
        assert set(rows) <= set(ends)
        assert ends[-1] < self.config.max_step_tokens
        self.marks["draft model caught up"] += len(rows) < len(chunks)
        for chunk in chunks:
            self.marks["draft model skipped tokens"] += bool(views[chunk.sequence_id].skipped)
            self.check_and_write(chunk, entries(views[chunk.sequence_id].sequence.token_ids))
        histories = (entries(row.history) for row in wanted)
        return [
            (predict(values, row.uniform) if values[-1] % 5 else 1, Score(-self.rng.random(), 1, [], []))
            for row, values in zip(wanted, histories, strict=True)
        ]

    def check_and_write(self, chunk, truth):
        slots, start = self.memory.blocks.view(np.int64), chunk.start
        assert start < chunk.end <= self.config.max_model_len, "the draft model got a bad chunk"
        for window, data in zip(self.windows, chunk.block_tables, strict=True):
            table, unseen = array("i", data), max(start + 1 - window, 0) if window else 0
            assert slots[table].ravel()[unseen:start].tolist() == truth[unseen:start], "the draft model's KV is wrong"
            self.marks["draft model inherited blocks"] += start >= BLOCK_TOKENS and table[0] in self.inherited
            for position in range(start, chunk.end):
                slots[table[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = truth[position]
        if self.states:
            states, source = self.state_memory.blocks.view(np.int64), chunk.state_source
            state = 0 if source < 0 else int(states[source, 0])
            assert entry(state, chunk.token_ids[0]) == truth[start], "the draft model's state is wrong"
            for position, slot in chunk.state_saves:
                assert slot != source or position == chunk.end, "the draft model overwrote its source"
                states[slot] = truth[position - 1]
