"""A disk that is slow, forgets and damages what it holds, and outlives every worker."""

import random

import numpy as np

from outlast.worker.cache.block_hashes import STATE_GROUP, group_of
from outlast.worker.plan import BlocksRead


class FakeDisk:
    def __init__(self, seed, marks):
        self.rng, self.marks, self.files = random.Random(seed), marks, {}
        self.fault_rate, self.pace = self.rng.choice([0, 0.1, 0.5]), self.rng.choice([0.1, 0.8])

    def connect(self, blocks, states):
        """A new worker knows what is on disk, and nothing of the last one's offers and reads."""
        self.blocks, self.states, self.stored = blocks, states, set(self.files)
        self.offers, self.reads = [], {}

    def pool_of(self, block_hash):
        return self.states if group_of(block_hash) == STATE_GROUP else self.blocks

    def offer(self, offer):
        self.offers += zip(offer.hashes, offer.blocks, strict=True)

    def drop(self, hashes):
        self.stored -= set(hashes)

    def act(self):
        """Runs in the middle of a step, when some of the offered blocks have been given to others."""
        while self.offers and self.rng.random() < 0.9:
            block_hash, block = self.offers.pop(0)
            if block >= 0 and block_hash not in self.stored:
                pool = self.pool_of(block_hash)
                copy = pool.copy_out(block, block_hash, np.empty(pool.block_bytes, np.uint8))
                self.marks["overwritten before it was written"] += not copy
                if copy:
                    self.files[block_hash] = copy
                    self.stored.add(block_hash)
        if self.files and self.rng.random() < self.fault_rate:
            block_hash = self.rng.choice(list(self.files))
            if self.rng.random() < 0.5:
                del self.files[block_hash]
            else:
                self.files[block_hash].contents[0] ^= self.rng.randrange(1, 256)

    def read(self, tasks):
        """Each task advances by a few blocks."""
        earlier = self.reads
        self.reads = {task.number: earlier.pop(task.number, (list(task.blocks), set())) for task in tasks}
        self.marks["read cancelled"] += any(left for left, _ in earlier.values())
        for left, missed in self.reads.values():
            while left and self.rng.random() < self.pace:
                block_hash, block = left.pop()
                if (copy := self.files.get(block_hash)) and copy.is_intact():
                    self.pool_of(block_hash).copy_in(block, copy)
                    self.marks["state from disk" if group_of(block_hash) == STATE_GROUP else "block from disk"] += 1
                else:
                    missed.add(block_hash)
                    self.stored.discard(block_hash)
                    self.marks["missed on disk"] += 1
        return [not left and BlocksRead(frozenset(missed)) for left, missed in self.reads.values()]
