from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from outlast.common.fair_queue import MAX_OVERTAKES, FairQueue, Share


def serve(queue):
    item = next(queue.candidates(1))
    queue.grant(item)
    queue.discard(item)
    return item


def test_priority_then_arrival_and_never_what_was_discarded():
    queue = FairQueue()
    for item, priority in zip("abcde", [1, 0, 0, -1, 0], strict=True):
        queue.push(item, Share(), priority)
    queue.discard("c")
    assert [serve(queue) for _ in range(4)] == list("dbea")
    assert list(queue.candidates(1)) == []


def test_a_stream_of_urgent_items_cannot_starve_the_oldest():
    queue, served = FairQueue(), []
    queue.push("patient", Share(), 10**9)
    for item in range(50):
        queue.push(item, Share(), 0)
        served.append(serve(queue))
    assert served.index("patient") == MAX_OVERTAKES


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 9)), max_size=6), st.integers(1, 12))
def test_places_end_up_divided_evenly_in_any_order_of_arrival(arrivals, places):
    queue, items = FairQueue(), []
    for tenant, call, count in arrivals:
        for _ in range(count):
            items.append((Share(tenant, call), len(items)))
            queue.push(items[-1], items[-1][0], 0)
        while item := next(queue.candidates(places), None):
            if len(queue.holders) == places:
                queue.revoke(next(queue.victims(item)))
            queue.grant(item)
    calls, keys = Counter(share for share, _ in queue.holders), Counter(share.tenant for share, _ in queue.holders)
    assert len(queue.holders) == min(places, len(items))
    for share, _ in set(items) - set(queue.holders):
        assert keys[share.tenant] >= max(keys.values()) - 1
        assert all(calls[share] >= held - 1 for other, held in calls.items() if other.tenant == share.tenant)
