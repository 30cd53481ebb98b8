"""A model whose next token depends on every cache slot that it reads, and a worker around it."""

from array import array
from collections import Counter, defaultdict, deque

import msgspec
import numpy as np

from outlast.backends.protocol import RECORD_BYTES, CacheMemory
from outlast.common.cache_geometry import CacheGeometry
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.progress import Span
from outlast.common.ipc.sequence_params import Score
from outlast.worker.cache.block_index import BlockIndex
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.disk_tier import DiskTier
from outlast.worker.cache.kv_cache import KvCache
from outlast.worker.cache.states import States
from outlast.worker.execution import sampling
from outlast.worker.execution.sampling import SequenceState
from outlast.worker.plan import UNKNOWN_TOKEN, ChunkResult, EncodeImage, LoadAdapter, ReadBlocks, StepPlan
from outlast.worker.scheduling.scheduler import Scheduler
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
    return CacheMemory(np.zeros((blocks, 8 * values), np.uint8), np.zeros((blocks, RECORD_BYTES), np.uint8))


def check_pool(pool, tables):
    """Asserts the pool's invariants, given every block table that uses it."""
    held = Counter(block for table in tables for block in table if block >= 0)
    assert pool._ref_counts == [held[block] for block in range(pool.size)], "reference counts are wrong"
    assert sorted([*held, *pool._idle, *pool._empty]) == list(range(pool.size)), "a block is lost or doubled"
    assert all(block in pool._hashes for block in pool._idle), "an idle block has no hash"
    assert not any(block in pool._hashes for block in pool._empty), "an empty block has a hash"
    listed = {block: block_hash for block_hash, copies in pool._copies.items() for block in copies}
    assert listed == pool._hashes, "the two hash tables disagree"


class Fault(Exception):
    pass


class FakeWorker:
    """With `overlaps` it acts like a GPU worker: it inherits no blocks, and sees a fault only in `collect`."""

    def __init__(
        self, config, windows, memory, state_memory, *, overlaps, whole_tiles, inject_fault, speculator=None, disk=None
    ):
        self.states, self.whole_tiles, self.disk, tier = None, whole_tiles, disk, disk and DiskTier(disk)
        if disk:
            disk.connect(BlockIndex(memory), state_memory and BlockIndex(state_memory))
        if state_memory:
            self.state_slots = state_memory.blocks.view(np.int64)
            self.states = States(
                BlockPool(len(self.state_slots), None if overlaps else BlockIndex(state_memory)), 32, tier
            )
        self.slots, self.windows = memory.blocks.view(np.int64), windows
        self.pool = BlockPool(len(memory.blocks), None if overlaps else BlockIndex(memory))
        self.geometry = CacheGeometry(windows, config.max_step_tokens)
        self.scheduler = Scheduler(
            KvCache(self.pool, self.geometry, self.states, tier),
            max_sequences=config.max_sequences,
            max_step_tokens=config.max_step_tokens,
            max_adapters=2,
            whole_tiles=whole_tiles,
        )
        self.config, self.inject_fault, self.speculates = config, inject_fault, bool(speculator)
        self.inbox, self.outbox = deque(), deque()
        self.stepper = Stepper(
            self.scheduler,
            self,
            overlaps=overlaps,
            set_spans=self.set_spans,
            send=self.outbox.append,
            speculator=speculator,
        )
        self.counter, self.frozen_by, self.spans = 0, None, []
        self.computed, self.sampled, self.sampled_ids = [], [], {}
        self.sequences, self.adapters, self.prepared, self.attempts = {}, {}, set(), Counter()
        self.forward_fault = self.sampled_fault = None
        self.marks = Counter()

    def set_spans(self, spans):
        self.spans = [Span(*span) for span in spans]

    def step(self):
        """Returns whether anything was computed."""
        while self.inbox:
            self.scheduler.apply_commands(self.inbox.popleft())
        before, was_pending = self.computed, self.stepper._pending
        self.oldest = [each for each in self.scheduler.running[:1] if not each.reading]  # a failed read requeues it
        self.stepper.step()
        worked = self.computed is not before
        assert worked or was_pending or self.scheduler.is_idle or self.plan.tasks, "work waits and nothing runs"
        self.check()
        return worked

    def prepare(self, plan):
        """From here on the fake knows only what came in a plan, as another process would."""
        self.plan = plan = msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=StepPlan)
        for sequence_id in plan.finished_ids:
            self.sequences.pop(sequence_id, None)
        for new in plan.admitted:
            self.sequences[new.sequence_id] = SequenceState(new.sequence_id, new.params, array("i", new.token_ids))
        reads = [task for task in plan.tasks if isinstance(task, ReadBlocks)]
        results = list(map(self.run_task, plan.tasks[: len(plan.tasks) - len(reads)]))
        self.marks["computed during a read"] += bool(reads and plan.chunks)
        return results + (self.disk.read(reads) if self.disk else [])

    def run_task(self, task):
        """Some tasks take two steps, as if an encoder ran for them."""
        self.marks[type(task).__name__] += 1
        self.attempts[task] += 1
        if isinstance(task, LoadAdapter):
            self.adapters[task.slot] = task.adapter
        elif self.attempts[task] <= task.sequence_id % 2:
            return False
        self.prepared.add((task.sequence_id, task.tile.start if isinstance(task, EncodeImage) else "grammar"))
        return True

    def forward(self, _):
        running, chunks = self.scheduler.running, self.plan.chunks
        held = self.scheduler._sequences
        assert all(running[0] is each or each.id not in held for each in self.oldest), "oldest preempted"
        assert all(chunk.token_ids for chunk in chunks), "a chunk is empty"
        assert sum(len(chunk.token_ids) for chunk in chunks) <= self.config.max_step_tokens
        assert len(running) <= self.config.max_sequences
        sources = [chunk.state_source for chunk in chunks]
        for chunk in chunks:
            self.sequences[chunk.sequence_id].advance(chunk)
            self.check_prepared(chunk, self.sequences[chunk.sequence_id].params)
            for position, slot in chunk.state_saves:  # the kernels take sequences in any order
                is_own = slot == chunk.state_source and position == chunk.end
                assert sources.count(slot) == is_own, "a source is overwritten"
            self.marks["overlap"] += UNKNOWN_TOKEN in chunk.token_ids
            self.marks["window freed"] += any(-1 in array("i", table) for table in chunk.block_tables)
        self.forward_fault, reached = (None, 0) if self.sampled_fault else self.inject_fault(chunks)
        self.computed = [(chunk, self.compute(chunk)) for chunk in chunks[:reached]]
        if self.disk:
            self.disk.act()

    def check_prepared(self, chunk, params):
        assert self.adapters.get(chunk.adapter_slot) == params.adapter, "the slot holds another adapter"
        assert not params.grammar or (chunk.sequence_id, "grammar") in self.prepared, "the grammar is not compiled"
        for tile in params.tiles:
            assert not (self.whole_tiles and tile.start < chunk.end < tile.end), "a tile was cut"
            if tile.start < chunk.end and chunk.start < tile.end:
                assert (chunk.sequence_id, tile.start) in self.prepared, "an image is not encoded"
            if tile.end <= chunk.end:
                self.prepared.discard((chunk.sequence_id, tile.start))

    def compute(self, chunk):
        start, end, known = chunk.start, chunk.end, self.sequences[chunk.sequence_id].token_ids
        token_ids = [self.sampled_ids[chunk.sequence_id] if token == UNKNOWN_TOKEN else token for token in known]
        truth, groups = entries(token_ids[:start]), []
        for group, (window, data) in enumerate(zip(self.windows, chunk.block_tables, strict=True)):
            table, unseen = array("i", data), max(start + 1 - window, 0) if window else 0
            assert min(table[unseen // BLOCK_TOKENS :]) >= 0, "a block was freed while it was in sight"
            values = truth[:unseen] + (self.slots[table].ravel()[unseen:start] ^ group).tolist()
            for position in range(start, end):
                values.append(entry(values[-1] if values else 0, token_ids[position]))
                self.slots[table[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = values[-1] ^ group
            groups.append(values)
        values = groups[hash((chunk.sequence_id, end)) % len(groups)]
        return self.recur(chunk, token_ids, values) if self.states else values

    def recur(self, chunk, token_ids, values):
        source, saves = chunk.state_source, dict(chunk.state_saves)
        self.marks["resumed from a snapshot"] += chunk.start > 0 and source != saves[chunk.end]
        state = 0 if source < 0 else int(self.state_slots[source, -1] ^ self.state_slots[source, 0])
        for position in range(chunk.start, chunk.end):
            state = entry(state, token_ids[position])
            values[position] += state != values[position]
            if (slot := saves.get(position + 1)) is not None:
                self.state_slots[slot] = 0, 0, 0, 0, 0, state
        return values

    def sample(self):
        self.sampled, self.sampled_ids, self.sampled_fault = [], defaultdict(int), self.forward_fault
        for chunk, values in self.computed:
            state = self.sequences[chunk.sequence_id]
            scores = [Score(logprob(values[at], state.token_ids[at + 1]), 1, [], []) for at in range(*chunk.scored)]
            assert UNKNOWN_TOKEN not in state.token_ids, "a sample would not see all of its history"
            self.sampled.append((state, result := ChunkResult(prompt_scores=scores)))
            for at in range(chunk.end - chunk.samples, chunk.end):
                if GIVES_NAN in state.token_ids:
                    result.error, result.has_bad_logits = "NaN", True
                    break
                self.sampled_ids[state.id] = predict(values[: at + 1], sampling.next_token(state, at).uniform)
                result.token_ids.append(self.sampled_ids[state.id])

    def collect(self):
        if fault := self.sampled_fault or self.forward_fault:
            raise Fault(fault)
        for state, result in self.sampled:
            state.resolve_unknown(result)
        return [result for _, result in self.sampled]

    def check(self):
        check_pool(self.pool, (table for sequence in self.scheduler.running for table in sequence.block_tables))
        if self.states:
            check_pool(self.states.pool, (sequence.state.held() for sequence in self.scheduler.running))
        for sequence in self.scheduler.running:
            held = sum(block >= 0 for table in sequence.block_tables for block in table)
            with_drafts = len(sequence.token_ids) + 7 * self.speculates
            assert held <= self.geometry.blocks_needed(with_drafts), "blocks behind a window were kept"
