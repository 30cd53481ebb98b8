from outlast.common.fair_queue import MAX_OVERTAKES, FairQueue


def test_priority_then_arrival_and_never_what_was_discarded():
    queue = FairQueue()
    for item, priority in zip("abcde", [1, 0, 0, -1, 0], strict=True):
        queue.push(item, priority)
    queue.discard("c")
    assert [queue.pop() for _ in range(len(queue))] == list("dbea")


def test_a_stream_of_urgent_items_cannot_starve_the_oldest():
    queue, served = FairQueue(), []
    queue.push("patient", 10**9)
    for item in range(50):
        queue.push(item, 0)
        served.append(queue.pop())
    assert served.index("patient") == MAX_OVERTAKES
