"""A stand-in for the Hugging Face Hub on loopback."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from benchmarks.launch import free_port
from outlast.frontend.hub.repository import Repository
from tests.support.hub import NAME, Hub
from tests.support.web import serving


@pytest.fixture
def point_at(monkeypatch):
    """The library reads its environment once, on import."""

    def point(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        for module in (_http, file_download):  # between its retries
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None}))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return point


@pytest.fixture
def hub(tiny, point_at):
    hub = Hub({path.name: path.read_bytes() for path in Path(tiny).iterdir()})
    with serving(lambda request: hub.answer(request)) as url:
        point_at(url)
        yield hub


@pytest.fixture
def repository(tmp_path):
    return Repository(NAME, download_dir=str(tmp_path), token=False)


@pytest.fixture(params=["HF_HUB_OFFLINE is set", "cannot be reached", "answers 503"])
def cut_off(request, hub, point_at, monkeypatch):
    """Gives what an error should then say."""
    forget_sessions = getattr(_http, "reset_sessions", lambda: None)  # before 1.0, a session knows if it is offline

    def cut():
        if "OFFLINE" in request.param:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            forget_sessions()
        elif "503" in request.param:
            hub.refusals["/"] = 503, {}
        else:
            point_at(f"http://127.0.0.1:{free_port()}")
        return request.param

    yield cut
    forget_sessions()
