"""What the server does when replicas never come back, against a stand-in for Ray Serve's handle."""

import asyncio
import functools
import itertools
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from outlast import EngineArgs, EngineDeadError, EngineGenerateError, SamplingParams
from outlast.cluster import replicas
from outlast.cluster.replica import Report
from outlast.engine import settings
from outlast.engine.core import Engine
from outlast.engine.stats import EngineStats
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import Terms

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("actors", "give_up_s", "kind", "cause"),
    [
        (itertools.count, 60, EngineGenerateError, "5 replicas died in turn"),
        (lambda: itertools.repeat(1), 1, EngineDeadError, "No replica has answered"),
    ],
)
def test_a_request_does_not_wait_for_ever(tiny, monkeypatch, actors, give_up_s, kind, cause):
    ids = actors()

    def die(*_):
        error = ActorDiedError()
        error.actor_id = next(ids)
        raise error

    handle = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=die))
    compute = functools.partial(replicas.Replicas, handle, [Report("a", 1000, 4, EngineStats())])
    engine = Engine(args := EngineArgs(tiny), settings.resolve(args), compute)
    for name in ("_PATIENCE_S", "_GIVE_UP_S"):
        monkeypatch.setattr(replicas, name, give_up_s)
    try:
        with pytest.raises(kind, match=cause):
            asyncio.run(engine.submit(Prompt(token_ids=[5]), Terms(SamplingParams()), "a").next())
    finally:
        engine.shutdown()
