from collections import Counter

import pytest
from msgspec.structs import replace

from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.engine.executors.supervisor import Cause, Supervisor
from outlast.engine.journal import Journal
from outlast.worker.cache.block_hashes import BlockHashes
from outlast.worker.cache.block_index import BlockIndex
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.states import States
from outlast.worker.speculation.draft_model import DraftModel
from tests.simulator.fakes import FakeWorker, new_memory
from tests.simulator.world import World, simulate

SEEDS = range(300)


def test_every_request_ends_once_with_the_right_tokens():
    marks = sum(map(simulate, SEEDS), Counter())
    rare = [
        "preemption",
        "cache hit",
        "scores reused",
        "LoadAdapter",
        "CompileGrammar",
        "EncodeImage",
        "damage",
        "isolated",
        "outage",
        "window freed",
        "resumed from a snapshot",
        "overlap",
        "accepted draft",
        "rejected draft",
        "draft model caught up",
        "draft model skipped tokens",
        "draft model inherited blocks",
        *(cause.value for cause in Cause),
    ]
    assert [name for name in rare if not marks[name]] == []


def test_a_suspect_that_is_preempted_again_and_again_starves_nobody():
    config = replace(World(1).supervisor.config, max_sequences=2, max_step_tokens=8)
    worker = FakeWorker(
        config,
        (7,),
        new_memory(4),
        None,
        overlaps=False,
        whole_tiles=False,
        inject_fault=lambda chunks: (None, len(chunks)),
    )
    worker.inbox.append([Add(1, [1] * 40, SequenceParams(prompt_length=40, max_length=47))])
    for _ in range(5):
        worker.step()
    # The pool holds the suspect's first chunks beside the other, and not its later ones.
    worker.inbox.append([Add(2, [1] * 32 + [2] * 60, SequenceParams(prompt_length=92, max_length=93), alone_until=92)])
    for _ in range(60):
        worker.step()
    assert sum(step.load.preemptions for step in worker.outbox) > 1
    assert worker.scheduler.is_idle


def trust_damaged_blocks(patch):
    patch.setattr(BlockIndex, "is_intact", lambda self, block: True)


def hash_blocks_without_their_prefix(patch):
    patch.setattr(
        BlockHashes,
        "at",
        lambda self, group, at: self._token_ids[16 * at : 16 * at + 16].tobytes()[:-2:2] + bytes([group]),
    )


def leak_shared_blocks(patch):
    hold = BlockPool.hold
    patch.setattr(BlockPool, "hold", lambda self, *blocks: hold(self, *blocks, *blocks))


def keep_the_state_of_a_rejected_draft(patch):
    patch.setattr(States, "reserve_for_drafts", lambda self, sequence, draft_ids: True)


def keep_the_draft_models_rejected_tokens(patch):
    patch.setattr(DraftModel, "begin_step", lambda self, sequence_ids: None)


def forget_to_replay(patch):
    patch.setattr(Journal, "worker_lost", lambda self: None)


def blame_outside_kills(patch):
    on_death = Supervisor.on_death

    def blaming(self, death, now):
        on_death(self, death, now)
        if death.cause is Cause.KILLED:
            self._journal.blame(death.running_spans, "killed")

    patch.setattr(Supervisor, "on_death", blaming)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (trust_damaged_blocks, "changed|logprobs are wrong"),
        (hash_blocks_without_their_prefix, "changed|logprobs are wrong"),
        (leak_shared_blocks, "reference counts"),
        (keep_the_state_of_a_rejected_draft, "changed"),
        (keep_the_draft_models_rejected_tokens, "draft model"),
        (forget_to_replay, "never ended"),
        (blame_outside_kills, "wrong request|innocent"),
    ],
)
@pytest.mark.slow
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        list(map(simulate, SEEDS))
