import pytest

from outlast import EngineArgs
from outlast.api.resolving.speculation import read_options
from outlast.cluster.plan import _for_replicas, cores_each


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


@pytest.mark.parametrize("option", ["draft_model", "speculative_model", "spec_model", "speculative_config"])
def test_a_replica_finds_a_draft_model_from_any_working_directory(tmp_path, monkeypatch, option):
    (tmp_path / "small").mkdir()
    monkeypatch.chdir(tmp_path)
    for name, expected in (("small", str(tmp_path / "small")), ("someone/small", "someone/small")):
        args = EngineArgs("someone/large", **{option: {"model": name} if option == "speculative_config" else name})
        assert read_options(_for_replicas(args, on_gpu=False)).draft.name == expected
