"""The chat page's tests run in the machine's own Chromium, and in its Firefox over WebDriver BiDi."""

import contextlib
import shutil

import httpx
import pytest
from playwright.sync_api import sync_playwright

from tests.support.agents import save_agent_model
from tests.support.page import HOST, WITNESS, Stage, Tab

BROWSERS = {
    "chromium": (
        ["chromium", "google-chrome"],
        {"args": ["--disable-quic", f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]},
    ),
    "firefox": (
        ["firefox-esr", "firefox"],
        {
            "channel": "moz-firefox",
            "firefox_user_prefs": {
                "network.dns.localDomains": HOST,
                "network.dns.disabled": True,
                "network.proxy.type": 0,
            },
        },
    ),
}


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.exhaustive)])
def browser(request, downloads):
    """It ends with each module, since Playwright's event loop would be in the way of other tests' own."""
    names, options = BROWSERS[request.param]
    path = next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on PATH")
    options = options | {"executable_path": path, "downloads_path": downloads}
    with sync_playwright() as driver, contextlib.closing(getattr(driver, request.param).launch(**options)) as launched:
        yield launched


@pytest.fixture
def new_tab(browser):
    """Opens tabs that share their storage. An uncaught error fails the test, as does a request to another server."""
    errors, hosts = [], set()

    def opened():
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda it: it.url.startswith("http") and hosts.add(httpx.URL(it.url).netloc))
        return Tab(page)

    with contextlib.closing(browser.new_context(viewport={"width": 1280, "height": 800})) as context:
        context.add_init_script(WITNESS)
        yield opened
    assert (errors, len(hosts)) == ([], 1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("page-model"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def shared_stage(model, tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("stage"), model) as stage:
        stage.start(model, "--served-model-name=tiny")
        yield stage


@pytest.fixture
def stage(shared_stage):
    yield shared_stage
    shared_stage.faults.clear()
    shared_stage.say()


@pytest.fixture
def own_stage(model, tmp_path):
    """It has no server yet."""
    with Stage(tmp_path, model) as stage:
        yield stage


@pytest.fixture
def tab(new_tab, stage):
    return new_tab().open(stage.url)
