from collections import Counter

import pytest

from outlast.protocols.checkpoint import Checkpoint
from outlast.stored.responses import steps
from tests.simulator.server_kills import simulate

pytestmark = pytest.mark.slow

SEEDS = range(40)


def test_no_accepted_response_is_lost_repeated_or_changed():
    marks = sum(map(simulate, SEEDS), Counter())
    assert marks["server killed"] > 150
    assert [
        name for name in ("resumed from tokens", "resumed at its end", "resumed after a call") if not marks[name]
    ] == []


@pytest.mark.parametrize("forgotten", ["the seed", "the call ids", "the parser's state"])
def test_it_notices_what_a_restart_forgets(monkeypatch, forgotten):
    if forgotten == "the seed":
        monkeypatch.setattr(Checkpoint, "restore_request", lambda self, request, size: request)
    elif forgotten == "the call ids":
        monkeypatch.setattr(steps.Recorder, "_replay", lambda self, step: self._events_of(step, None, {}))
    else:
        monkeypatch.setattr(steps.Recorder, "_replay", lambda self, step: None)
    with pytest.raises((AssertionError, steps.CannotResumeError)):
        list(map(simulate, SEEDS))
