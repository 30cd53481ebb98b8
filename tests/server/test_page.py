"""The chat page, in headless Chromium."""

import contextlib
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.launch import launch
from tests.support import checkpoints, vision, wait_until, web

pytestmark = pytest.mark.exhaustive

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.fail("These tests need chromium on PATH.")
    )
    with (
        sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=path, args=OFFLINE)) as it,
    ):
        yield it


@pytest.fixture
def page(browser):
    """Fails the test on an uncaught error, or on a request that leaves the page's own server."""
    with contextlib.closing(browser.new_page()) as opened:
        errors, hosts = [], set()
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("request", lambda request: hosts.add(httpx.URL(request.url).netloc))
        yield opened
        assert (errors, len(hosts - {b""})) == ([], 1)


def ask(page, text, **settings):
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))
    page.fill("#message", text)
    with page.expect_request("**/chat/completions") as sent:
        page.press("#message", "Enter")
    return sent.value.post_data_json


def answers(page):
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".assistant .content").all_text_contents()


def test_a_conversation_is_what_the_api_gives(page, server):
    page.goto(server.url)
    expect(page.locator("#model option")).to_have_text(["tiny", "alias"])
    page.fill("#system", "Be brief.")
    messages, sampling = [{"role": "system", "content": "Be brief."}], {"temperature": 0.7, "seed": 5, "max_tokens": 20}
    for question in ("Hello", "And then?"):
        ask(page, question, **sampling)
        messages.append({"role": "user", "content": question})
        reply = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": messages, **sampling}).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        assert answers(page)[-1] == messages[-1]["content"]
    page.click("#clear")
    assert len(ask(page, "Anew")["messages"]) == 2


def test_markup_from_a_user_or_a_model_stays_text(page, server):
    def force_the_answer(route):
        route.continue_(post_data=route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}})

    page.route("**/chat/completions", force_the_answer)
    page.goto(server.url)
    ask(page, MARKUP)
    assert answers(page) == page.locator(".user p").all_text_contents() == [MARKUP]
    assert (page.locator("#turns img, #turns b").count(), page.title()) == (0, "Outlast")


def test_a_refused_question_shows_its_cause_and_spoils_no_later_one(page, server):
    page.goto(server.url)
    ask(page, "long " * 5000, max_tokens=2)
    expect(page.locator(".assistant .bad")).to_contain_text("tokens")
    expect(page.locator("#message")).to_have_value("long " * 5000)
    assert ask(page, "short")["messages"] == [{"role": "user", "content": "short"}]


def test_key_root_path_stop_and_plots(page, tiny, faults):
    faults.add("dawdle", times=10**6)
    with launch(tiny, "--root-path=/llm", "--api-key=sécret", '--override-generation-config={"top_k": 1}') as server:
        page.route(
            "**/chat/*", lambda route: route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})
        )
        page.goto(f"{server.url}/llm/")
        for reason, key in (("needs its API key", "wrong"), ("refused that key", "sécret")):
            expect(page.locator("#key-reason")).to_contain_text(reason)
            page.fill("#key", key)
            page.press("#key", "Enter")
        expect(page.locator("#model option")).to_have_count(1)
        ask(page, "Go on and on")
        expect(page.locator("#rate output")).not_to_have_text(re.compile("^0?$"))
        expect(page.locator("#cache output")).not_to_have_text("0.0")
        server.worker().kill()
        expect(page.locator("#restarts output")).to_have_text("1")
        page.click("#stop")
        expect(page.locator(".assistant small")).to_have_text("Stopped")
        wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 0)
        assert 'finished_reason="abort",model_name="' + tiny + '"} 1.0' in httpx.get(f"{server.url}/metrics").text
    expect(page.locator("#health")).to_have_text("The server does not answer")


def test_an_image_reaches_the_model(page, tiny_qwen_vl, tmp_path):
    with launch(tiny_qwen_vl) as server:
        page.goto(server.url)
        for seed in (1, 2):
            vision.noise(64, 48, seed).save(tmp_path / "image.png")
            page.set_input_files("#images", tmp_path / "image.png")
            expect(page.locator("#attached img")).to_have_count(1)
            sent = ask(page, "What is this?", temperature=0, max_tokens=12)
            reply = httpx.post(
                f"{server.url}/v1/chat/completions", json=sent | {"stream": False, "stream_options": None}
            )
            assert answers(page)[-1] == reply.json()["choices"][0]["message"]["content"]
        assert [part["type"] for part in sent["messages"][2]["content"]] == ["image_url", "text"]
        assert page.locator(".user img").evaluate_all("all => all.map(each => each.naturalWidth)") == [64, 64]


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


def test_the_picker_chooses_among_the_models_that_can_chat(page, tiny, tmp_path):
    other = checkpoints.save_model(tmp_path / "other", num_hidden_layers=1)
    with launch(tmp_path / "missing", EMBEDDER, tiny, other) as server:
        page.goto(server.url)
        expect(page.locator("#model option")).to_have_text([tiny, other, f"{tmp_path / 'missing'} (failed)"])
        page.select_option("#model", other)
        sent = ask(page, "Hello", temperature=0, max_tokens=12)
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=sent | {"stream": False, "stream_options": None})
        assert (sent["model"], answers(page)) == (other, [reply.json()["choices"][0]["message"]["content"]])
        expect(page.locator("#queue output")).to_have_text("0")
