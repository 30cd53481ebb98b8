from collections import Counter

import pytest

from outlast.worker.cache.block_index import BlockCopy, BlockIndex, checksum_of
from outlast.worker.scheduling.admission import Admission
from tests.simulator.world import servers_on_one_disk, simulate


def simulate_all():
    return sum((simulate(seed, servers_on_one_disk) for seed in range(60)), Counter())


@pytest.mark.slow
def test_a_slow_and_faulty_disk_changes_no_token():
    rare = ["block from disk", "state from disk", "missed on disk", "read cancelled", "computed during a read"]
    marks = simulate_all()
    assert [name for name in (*rare, "overwritten before it was written") if not marks[name]] == []


def store_a_block_that_was_reused(patch):
    def copy_out(self, block, block_hash, out):
        out[:] = self._blocks[block]
        return BlockCopy(block_hash, checksum_of(block_hash, out), out)

    patch.setattr(BlockIndex, "copy_out", copy_out)


def go_on_after_a_missed_read(patch):
    finish_read = Admission.finish_read
    patch.setattr(Admission, "finish_read", lambda self, sequence, missed: finish_read(self, sequence, frozenset()))


@pytest.mark.parametrize("plant", [store_a_block_that_was_reused, go_on_after_a_missed_read])
@pytest.mark.slow
def test_a_planted_bug_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"changed|logprobs are wrong"):
        simulate_all()
