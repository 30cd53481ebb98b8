"""The API key, a proxy's path, and other sites."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.support import web
from tests.support.page import COUNTING

pytestmark = pytest.mark.exhaustive


def test_the_key_is_asked_for_and_kept_as_long_as_the_user_wants(new_tab, own_stage):
    own_stage.start(own_stage.model, "--root-path=/llm", "--api-key=sécret")
    tab = new_tab().open(url := f"{own_stage.url}llm/")
    dialog = tab.page.locator("#key-dialog")
    expect(dialog).to_be_visible()
    tab.page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()
    expect(tab.notices).to_contain_text("needs its API key")
    expect(tab.input).to_be_focused()
    tab.send("Count")
    for reason, key in (("needs its API key", "wrong"), ("refused that key", "sécret")):
        expect(dialog.get_by_text(reason)).to_be_visible()
        tab.page.fill("#key", key)
        tab.page.press("#key", "Enter")
    expect(tab.notices).to_be_empty()
    own_stage.say_slowly(COUNTING)
    tab.input.press("Enter")
    tab.response_id()
    tab.reload()
    expect(tab.answers).to_have_text([COUNTING])
    assert "cret" not in tab.page.evaluate("JSON.stringify(localStorage)")

    other = new_tab().open(url)
    other.page.check("#remember-key")
    other.page.fill("#key", "sécret")
    other.page.press("#key", "Enter")
    expect(other.page.locator("#model")).to_be_visible()
    third = new_tab().open(url)
    expect(third.page.locator("#model")).to_be_visible()
    third.button("Forget the API key").click()
    expect(third.page.locator("#key-dialog")).to_be_visible()
    assert "cret" not in third.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_news_of_the_models_does_not_reopen_the_dialog_as_it_closes(new_tab, own_stage):
    own_stage.start(own_stage.model, "--api-key=secret")
    page = new_tab().open(own_stage.url).page
    expect(page.locator("#key-dialog")).to_be_visible()
    assert not page.evaluate("""async () => {
        const { emit } = await import("./page/state/events.js");
        const dialog = document.querySelector("#key-dialog");
        dialog.close();
        emit("models");
        await new Promise((wake) => setTimeout(wake, 200));
        return dialog.open;
    }""")


def test_another_sites_page_is_refused_and_cannot_pose_as_a_proxy(browser, server):
    seen = []

    def answer(request):
        seen.append(request.headers)
        return 200, {"Content-Type": "text/html"}, b"<p>Another site"

    with web.serving(answer) as site, contextlib.closing(browser.new_page()) as other:
        other.goto(site)
        with other.expect_response("**/completions") as reply:
            post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: new Blob([`{\"prompt\": \"a\"}`])})"
            other.evaluate(post, f"{server.url}/v1/completions")
        assert reply.value.status == 403
        other.evaluate("fetch('/', {headers: {Connection: 'close', 'X-Forwarded-For': '127.0.0.1'}})")
    assert [each["Connection"] for each in seen if "X-Forwarded-For" in each] == ["keep-alive"]
