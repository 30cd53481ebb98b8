"""What the server does when replicas never come back, against a stand-in for Ray Serve's handle."""

import asyncio
import functools
import itertools
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from outlast import EngineArgs, EngineDeadError, EngineGenerateError, SamplingParams
from outlast.api.resolving import settings
from outlast.cluster import replicas
from outlast.cluster.replica import Report
from outlast.engine.core import Engine
from outlast.engine.stats import EngineStats
from outlast.frontend.request import Prompt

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
    executor = functools.partial(replicas.Replicas, handle, [Report("a", 1000, 4, EngineStats())])
    engine = Engine(settings.resolve(EngineArgs(tiny)), executor)
    for name in ("_UNHEALTHY_S", "_GIVE_UP_S"):
        monkeypatch.setattr(replicas, name, give_up_s)
    try:
        with pytest.raises(kind, match=cause):
            asyncio.run(engine.submit_unprepared(Prompt(token_ids=[5]), SamplingParams()).next())
    finally:
        engine.shutdown()
