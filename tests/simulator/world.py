"""One run: faults for a while, then calm, in which every request must end as if undisturbed."""

import math
import random
from collections import Counter

from outlast.common.ipc.messages import Ready
from outlast.common.ipc.worker_config import ModelSource, WorkerConfig
from outlast.engine.executors.supervisor import Cause, Death, Supervisor, Watchdog
from outlast.engine.journal import Journal
from tests.simulator.clients import TILE_TOKENS, random_client
from tests.simulator.disk import FakeDisk
from tests.simulator.drafts import FakeDraft
from tests.simulator.fakes import CRASHES, HANGS, VOCAB_SIZE, FakeWorker, Fault, new_memory

STORM_TICKS, MAX_TICKS = 40, 5000


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.windows = rng.choice([(0,), (0,), (0, 0), (5, 0), (0, 20, 20), (7,)])
        self.state_slots, self.whole_tiles = [4, 6, 0, 0, 0, 9, 20][seed % 7], seed % 5 == 0
        config = WorkerConfig(
            model=ModelSource({}, {}),
            backend="native",
            dtype="auto",
            quantization=None,
            instruction_set=None,
            threads=1,
            max_model_len=1000,
            max_sequences=rng.choice([1, 3, 8]),
            max_step_tokens=rng.choice([8, 21, 64]),
            min_step_tokens=TILE_TOKENS if self.whole_tiles else 1,
            memory_bytes=0,
            cache_bytes=None,
            cache_blocks=rng.choice([2, 4, 5, 7, 12]) * len(self.windows),
        )
        self.journal = Journal(max_sent=rng.choice([2, 20]), budget_bytes=rng.choice([3000, 10**6]))
        self.supervisor, self.watch = Supervisor(self.journal, config), Watchdog(4)
        self.stems = [rng.choices(range(1, VOCAB_SIZE), k=90 if any(self.windows) else 50) for _ in range(2)]
        self.stems[1][16:] = self.stems[0][16:]  # the same blocks behind another beginning
        self.fault_rate = rng.choice([0, 0.05, 0.2])
        self.storm_ticks = STORM_TICKS
        self.overlaps = seed % 3 == 0
        self.draft = FakeDraft(seed, config) if seed % 2 == 0 and not self.overlaps else None
        self.clients, self.preparing = {}, []
        self.worker = self.memory = None
        self.now, self.failing_starts = 0.0, 0
        self.marks, self.smallest_pool = Counter(), math.inf
        self.disk, self.abort_rate = None, 0.02

    def run(self):
        for tick in range(MAX_TICKS):
            self.storm = tick < self.storm_ticks
            if not self.storm and all(client.stream.ended for client in self.clients.values()):
                break
            self.now += 0.5
            self.callers_act()
            self.engine_acts()
            if self.worker and not self.worker.frozen_by and self.rng.random() < 0.9:
                self.worker_acts(self.worker)
        for client in self.clients.values():
            client.verify(had_outage=self.marks["outage"], smallest_pool=self.smallest_pool)
            self.marks["isolated"] += "isolated" in str(client.error)
        assert self.journal.unfinished == 0, "the journal kept an ended request"
        if self.worker and not self.worker.frozen_by and self.supervisor.ready_at is not None:
            self.worker.forward_fault = self.worker.sampled_fault = None
            self.worker.inbox.append(self.journal.take_commands())
            assert not self.worker.step(), "the worker kept an ended request"
            assert self.worker.pool.free == self.worker.pool.size, "blocks leaked"
        return self.marks

    def submit(self, client):
        self.clients[client.request] = client
        self.journal.submit(client.request)
        return client

    def callers_act(self):
        rng = self.rng
        if self.storm and rng.random() < 0.08:
            for _ in range(rng.choice([1, 1, 3])):
                self.submit(random_client(rng, self.stems, self.journal.abort, self.whole_tiles))
        if self.storm and self.clients and rng.random() < self.abort_rate:
            client = rng.choice(list(self.clients.values()))
            client.aborted = True
            self.journal.abort(client.request)
        for client in self.clients.values():
            if not client.stream.ended and rng.random() < 0.3:
                client.read()

    def engine_acts(self):
        journal, supervisor, worker = self.journal, self.supervisor, self.worker
        if self.preparing and self.rng.random() < 0.8:
            request = self.preparing.pop(0)
            journal.open(request, self.clients[request].prepare())
        if worker:
            self.deliver(self.rng.choice([0, 1, 9]))
            if not supervisor.work_is_pending:
                self.watch.reset()
            elif self.watch.is_stalled(self.now, worker.counter) and worker.frozen_by:
                self.on_worker_death(worker.frozen_by)
        elif supervisor.start_at <= self.now:
            self.start_worker()
        if supervisor.error:
            journal.fail_all(supervisor.error)
        self.preparing += journal.admit()
        if self.worker and (commands := supervisor.take_commands()):
            self.worker.inbox.append(commands)

    def deliver(self, most):
        for _ in range(min(most, len(self.worker.outbox))):
            report = self.worker.outbox.popleft()
            if isinstance(report, Ready):
                self.supervisor.on_ready(report, self.now)
                continue
            self.supervisor.on_step(report)
            self.marks["preemption"] += report.load.preemptions
            for drafted, accepted in report.load.drafts:
                self.marks.update({"accepted draft": accepted, "rejected draft": drafted - accepted})
            for update in report.updates:
                self.marks["cache hit"] += update.cached_tokens > 0
                self.marks["scores reused"] += bool(update.cached_tokens and update.prompt_scores)
                self.journal.apply(update)

    def start_worker(self):
        self.supervisor.on_start()
        self.watch.reset()
        if self.failing_starts:
            self.failing_starts -= 1
            self.supervisor.on_death(Death(Cause.CRASHED, "no start"), self.now)
            self.marks["outage"] += bool(self.supervisor.error)
            return
        blocks = self.supervisor.config.cache_blocks
        self.memory = self.memory or (new_memory(blocks), self.state_slots and new_memory(self.state_slots, 6))
        self.worker = FakeWorker(
            self.supervisor.config,
            self.windows,
            *self.memory,
            overlaps=self.overlaps,
            whole_tiles=self.whole_tiles,
            speculator=self.draft and self.draft.new_speculator(self.marks),
            inject_fault=self.inject_fault,
            disk=self.disk,
        )
        self.worker.marks = self.marks
        self.smallest_pool = min(self.smallest_pool, self.worker.scheduler.cache.capacity_tokens)
        self.worker.outbox.append(Ready(blocks, "", self.windows))

    def worker_acts(self, worker):
        try:
            cause = None if worker.step() else self.random_fault([])
        except Fault as fault:
            [cause] = fault.args
        if cause in (Cause.STALLED, Cause.STOPPED):
            worker.frozen_by = Death(cause, "", worker.spans)
        elif cause:
            self.on_worker_death(Death(cause, "", worker.spans))
        else:
            worker.counter += 1

    def inject_fault(self, chunks):
        """What goes wrong in this step, and how many of its chunks are computed before that."""
        tokens = {token for chunk in chunks for token in chunk.token_ids}
        cause = Cause.CRASHED if CRASHES in tokens else Cause.STALLED if HANGS in tokens else self.random_fault(chunks)
        return cause, self.rng.randint(0, len(chunks)) if cause else len(chunks)

    def random_fault(self, chunks):
        if not self.storm or self.rng.random() >= self.fault_rate:
            return None
        cause = self.rng.choice([Cause.KILLED] * 4 + [Cause.STOPPED, Cause.OUT_OF_MEMORY, Cause.CRASHED])
        # Any more of these would be fair grounds for blame.
        most = {Cause.OUT_OF_MEMORY: 3, Cause.CRASHED: 1 if chunks else 0}.get(cause, MAX_TICKS)
        return cause if self.marks[cause.value] < most else None

    def on_worker_death(self, death):
        self.deliver(self.rng.randint(0, 2) if death.cause is Cause.KILLED else MAX_TICKS)  # a kill can tear a frame
        self.marks[death.cause.value] += 1
        self.worker = None
        self.supervisor.on_death(death, self.now)
        if death.cause is Cause.OUT_OF_MEMORY or (self.disk and self.disk.rng.random() < 0.5):
            self.memory = None
        elif self.rng.random() < 0.5:
            table = self.rng.choice([table for memory in self.memory for table in memory or ()])
            table[self.rng.randrange(len(table)), self.rng.randrange(48)] ^= 1
            self.marks["damage"] += 1
        if self.storm and self.rng.random() < 0.05:
            self.failing_starts = self.rng.randint(1, 4)


def one_server(seed):
    return World(seed).run()


def servers_on_one_disk(seed):
    """Each has other requests, which begin as those of the last one did."""
    disk = FakeDisk(seed, Counter())
    for number in range(3):
        world = World(seed)
        world.rng.seed(f"{seed} {number}")
        world.disk, world.overlaps, world.abort_rate = disk, False, 0.1
        disk.marks += world.run()
    return disk.marks


def simulate(seed, run=one_server):
    """Counts of the rare events that the run reached."""
    try:
        return run(seed)
    except Exception as error:
        error.add_note(f"The simulator's seed was {seed}.")
        raise
