"""Reloads, and servers that go away."""

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.page import COUNTING, said

pytestmark = pytest.mark.exhaustive


def begin(tab, stage, text=COUNTING):
    stage.say_slowly(text)
    tab.send("Count")
    expect(tab.answers).to_contain_text(["0 1 2"])
    return tab.response_id()


def test_an_answer_goes_on_after_a_reload_and_then_leaves_the_server(tab, stage):
    response = begin(tab, stage)
    with stage.frozen():
        tab.reload()
        expect(tab.answers).to_contain_text(["0 1 2"])
        expect(tab.page.locator("#stop")).to_be_visible()
    assert tab.finish() is None  # no new request
    expect(tab.answers).to_have_text([COUNTING])
    wait_until(lambda: not stage.has_response(response))


def test_more_answers_at_once_than_the_browser_has_connections(tab, stage):
    stage.say_slowly(*[COUNTING] * 8)
    with stage.frozen():
        for count in range(1, 9):
            tab.page.click("#new")
            expect(tab.answers).to_have_count(0)
            tab.send(f"Count {count}")
            wait_until(lambda count=count: sum("response" in each for each in tab.stored("messages")) == count, 20)
    wait_until(lambda: [each["text"] for each in tab.stored("messages") if "stats" in each] == [COUNTING] * 8)
    expect(tab.page.locator("#outage")).to_be_hidden()


def test_an_answer_goes_on_after_a_restart_with_a_state_folder(new_tab, own_stage, tmp_path):
    stage, arguments = own_stage, (own_stage.model, "--state-dir", tmp_path / "state")
    stage.start(*arguments)
    tab = new_tab().open(stage.url)
    response = begin(tab, stage, text := f"{COUNTING} {COUNTING}")
    for signal in ("kill", "terminate"):
        getattr(stage.server.process, signal)()
        stage.server.process.wait()
        expect(tab.note).to_contain_text("The server does not answer. Waiting")
        stage.say(text)
        stage.start(*arguments)
        expect(tab.note).to_be_empty()
    tab.finish()
    expect(tab.answers).to_have_text([text])
    assert len(tab.page.evaluate("sent")) == 1
    wait_until(lambda: not stage.has_response(response))


def test_stop_during_an_outage_reaches_the_next_server(new_tab, own_stage, tmp_path):
    stage, arguments = own_stage, (own_stage.model, "--state-dir", tmp_path / "state")
    stage.start(*arguments)
    tab = new_tab().open(stage.url)
    response = begin(tab, stage, COUNTING * 40)
    stage.close()
    tab.page.click("#stop")
    wait_until(lambda: tab.stored("leftovers"))
    stage.say(COUNTING * 40)
    stage.start(*arguments)
    wait_until(lambda: not stage.has_response(response) and not stage.server.metrics()["vllm:num_requests_running"])


def test_an_outage_is_a_gap_and_a_message_and_the_page_follows_the_next_model(new_tab, own_stage):
    stage = own_stage
    stage.start(stage.model, "--served-model-name=before")
    tab = new_tab().open(stage.url)
    tab.page.select_option("#model", "before")
    begin(tab, stage, COUNTING * 20)
    expect(tab.page.locator("#rate output")).not_to_have_text(["0"])
    stage.close()
    expect(tab.notices).to_contain_text("The server has not answered since")
    expect(tab.page.locator("#rate output")).to_have_text("–")  # noqa: RUF001
    partial = tab.answers.text_content().strip()

    stage.say(" The rest.", "Two.")
    stage.start(stage.model, "--served-model-name=after")
    expect(tab.notices).to_be_empty()
    expect(tab.page.locator("#model option")).to_have_text(["after"])
    expect(tab.page.locator("#outage")).to_be_visible()
    assert tab.page.get_attribute("#rate .line", "d").count("M") >= 2
    assert tab.page.get_attribute("#rate .outage", "d")
    expect(tab.note).to_contain_text("no longer has this answer")
    tab.button("Continue").click()
    expect(tab.answers).to_have_text([f"{partial} The rest."])
    assert tab.finish()["model"] == "after"

    stage.server.worker().kill()
    expect(tab.page.locator("#restarts output")).to_have_text("1")
    stage.close()
    tab.ask("Anybody?")
    expect(tab.note).to_have_text("The server does not answer.Try again")


def test_a_server_that_can_store_nothing_still_answers(new_tab, own_stage, tmp_path):
    own_stage.start(own_stage.model, "--state-dir", tmp_path / "state", "--max-stored-bytes=1")
    own_stage.say("Hi.", "Hi.")  # the refused background response may take one
    tab = new_tab().open(own_stage.url)
    request = tab.ask("Hello")
    assert (said(request), request["store"]) == (["Hello"], False)
    expect(tab.answers).to_have_text(["Hi."])
