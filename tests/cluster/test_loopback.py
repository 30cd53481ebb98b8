import importlib
import inspect

import pytest

from outlast import EngineDeadError

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.parametrize("change", [('"[::]:0"', '"0.0.0.0:0"'), ("= add_port_to", "= tls.add_port_to"), None])
def test_a_ray_that_the_patch_does_not_fit_is_refused(change, monkeypatch):
    from outlast.cluster.loopback import keep_serve_on_loopback

    internals = importlib.import_module("ray.serve._private.replica")
    if change:
        source = inspect.getsource(internals).replace(*change)
        monkeypatch.setattr(inspect, "getsource", lambda _: source)
    else:
        monkeypatch.delattr(internals, "add_port_to_grpc_server")
    with pytest.raises(EngineDeadError, match="every interface"):
        keep_serve_on_loopback()
