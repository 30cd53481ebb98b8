"""The order in which an encoder takes its sequences."""

from hypothesis import given
from hypothesis import strategies as st

from outlast.common.fair_queue import MAX_OVERTAKES, Share
from outlast.common.ipc.messages import Abort, Add
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.worker.plan import ChunkResult
from outlast.worker.scheduling.encoder_scheduler import EncoderScheduler


def add(number, length=1, tenant=0, call=0, priority=0, is_suspect=False):
    params = SequenceParams(prompt_length=length, max_length=length + 1, priority=priority)
    return Add(number, [0] * length, params, alone_until=length * is_suspect, share=Share(tenant, call))


def steps_of(commands, max_sequences=1):
    scheduler, steps = EncoderScheduler(max_sequences=max_sequences, max_step_tokens=20), []
    scheduler.apply_commands(commands)
    while not scheduler.is_idle:
        plan = scheduler.plan()
        step = scheduler.commit(plan, [ChunkResult(pooled=b"1234") for _ in plan.chunks])
        steps.append([update.sequence_id for update in step.updates])
    assert (step.load.running, scheduler.has_suspects) == (0, False)
    return steps


def test_keys_take_turns_and_so_do_a_keys_calls():
    first, second, other_key = range(3), range(10, 13), range(20, 23)
    adds = [add(at) for at in first] + [add(at, call=1) for at in second] + [add(at, tenant=1) for at in other_key]
    assert [number for [number] in steps_of(adds)] == [0, 20, 10, 21, 1, 22, 11, 2, 12]


def test_priority_comes_first_and_starves_nothing():
    order = [number for [number] in steps_of([add(0, priority=1), *(add(at) for at in range(1, 99))])]
    assert order.index(0) == MAX_OVERTAKES


small = st.integers(0, 2)


@given(
    st.lists(st.tuples(st.integers(1, 30), small, small, small, st.booleans()), min_size=1), st.sets(st.integers(0, 9))
)
def test_each_runs_once_and_whole_within_the_limits_and_a_suspect_alone(rows, aborted):
    adds = [add(at, *row) for at, row in enumerate(rows)]
    steps = steps_of([*adds, *map(Abort, aborted)], max_sequences=4)
    assert sorted(number for step in steps for number in step) == sorted(set(range(len(adds))) - aborted)
    for step in (step for step in steps if len(step) > 1):
        assert len(step) <= 4
        assert sum(len(adds[at].token_ids) for at in step) <= 20
        assert not any(adds[at].alone_until for at in step)
