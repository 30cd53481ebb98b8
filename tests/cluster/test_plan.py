import pytest

from outlast.cluster.plan import cores_each


@pytest.mark.parametrize(
    ("replicas", "slots", "cores"),
    [
        (2, [(16, 2)], 8),
        (3, [(16, 3), (16, 3)], 8),  # a replica lies on one machine
        (2, [(16, 2), (4, 2), (0, 2)], 8),
        (2, [(64, 1), (8, 1)], 8),  # one GPU each
        (3, [(64, 1), (8, 1)], 0),
        (1, [], 0),
    ],
)
def test_replicas_get_the_most_cores_with_which_all_fit(replicas, slots, cores):
    assert cores_each(replicas, slots) == cores
