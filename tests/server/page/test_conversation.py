"""Asking, stopping, editing and the settings."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.page import COUNTING, said

pytestmark = pytest.mark.slow


def test_a_conversation_is_what_the_chat_api_gives(tab, stage):
    tab.set(system="Be brief.", temperature="0,7", seed=5, max_output_tokens=20)
    messages, sampling = [{"role": "system", "content": "Be brief."}], {"temperature": 0.7, "seed": 5, "max_tokens": 20}
    expected = []
    for question in ("Hello", "And then?"):
        assert tab.ask(question)["temperature"] == 0.7
        messages.append({"role": "user", "content": question})
        reply = httpx.post(f"{stage.server.url}/v1/chat/completions", json={"messages": messages, **sampling}).json()
        expected.append(reply["choices"][0]["message"]["content"])
        messages.append({"role": "assistant", "content": expected[-1]})
    wait_until(lambda: {each["text"] for each in tab.stored("messages")} == {"Hello", "And then?", *expected})
    expect(tab.input).to_be_focused()
    tab.page.click("#new")
    expect(tab.answers).to_have_count(0)
    assert said(tab.ask("Anew")) == ["Anew"]


def test_a_setting_that_is_no_number_is_named_and_nothing_is_sent(tab):
    for name, typed in (("temperature", "0.7.1"), ("max_output_tokens", "1,000"), ("top_p", "9"), ("seed", "9" * 17)):
        tab.set(**{name: typed})
        tab.send("Hello")
        expect(tab.page.locator(f"[name={name}]")).to_be_focused()
        expect(tab.page.locator(f"[name={name}] + small")).to_contain_text("must be")
        tab.set(**{name: ""})
    expect(tab.input).to_have_value("Hello")
    assert tab.page.evaluate("sent") == []


def test_a_double_click_on_send_sends_once_and_does_not_stop(tab, stage, browser):
    stage.say("One.", "Two.")
    with stage.frozen():
        tab.input.fill("First")
        if browser.browser_type.name == "chromium":
            tab.page.dblclick("#send", delay=50)
        else:  # over BiDi, two clicks can be too far apart to count as a double click
            tab.page.evaluate("async () => { await send.click(); document.getElementById('stop').click(); }")
        expect(tab.note).to_have_text("Waiting for the first token")
    expect(tab.answers).to_have_text(["One."])
    tab.finish()
    assert said(tab.ask("Second")) == ["First", "One.", "Second"]


def test_a_question_that_was_stopped_before_its_first_token_stays_in_the_history(tab, stage):
    with stage.frozen():
        tab.send("First")
        tab.page.click("#stop")
        expect(tab.note).to_contain_text("Stopped")
        expect(tab.input).to_be_focused()
    tab.set(max_output_tokens=2)
    assert said(tab.ask("Second")) == ["First", "Second"]


def test_stop_ends_the_work_and_continue_goes_on_from_the_text(tab, stage):
    stage.say_slowly("Start. " + COUNTING * 20, " and so on.")
    tab.send("Count")
    expect(tab.answers).to_contain_text(["Start. 0 1 2"])
    response = tab.response_id()
    tab.page.click("#stop")
    wait_until(lambda: not stage.has_response(response) and not stage.server.metrics()["vllm:num_requests_running"])
    [partial] = [each["text"] for each in tab.stored("messages") if each["role"] == "assistant"]
    tab.button("Continue").click()
    expect(tab.answers).to_have_text([f"{partial} and so on."])
    assert said(tab.finish()) == ["Count", partial]
    # The model's prompt ends inside its own message.
    prompt = {"messages": [{"role": "user", "content": "Count"}, {"role": "assistant", "content": partial}]}
    tokens = httpx.post(f"{stage.server.url}/tokenize", json=prompt | {"continue_final_message": True}).json()["count"]
    [stats] = wait_until(lambda: [each["stats"] for each in tab.stored("messages") if "stats" in each])
    assert stats["contextUsed"] - stats["tokens"] == tokens


def test_edits_and_new_answers_keep_their_earlier_versions(tab, stage):
    stage.say("A1", "B1", "B2", "A2")
    tab.ask("a")
    tab.ask("b")
    tab.button("Regenerate").last.click()
    expect(tab.answers).to_have_text(["A1", "B2"])
    assert said(tab.finish()) == ["a", "A1", "b"]
    tab.button("Edit").first.click()
    tab.page.get_by_label("Edited message").fill("a, edited")
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["A2"])
    assert said(tab.finish()) == ["a, edited"]
    expect(tab.input).to_be_focused()
    tab.button("Earlier version").click()
    expect(tab.answers).to_have_text(["A1", "B2"])
    tab.button("Earlier version").last.click()
    expect(tab.answers).to_have_text(["A1", "B1"])
    shown = {each["id"] for each in tab.stored("messages") if each["text"] == "B1"}
    wait_until(lambda: tab.stored("conversations")[0]["shown"] in shown)
    tab.reload()
    expect(tab.answers).to_have_text(["A1", "B1"])


def test_the_keyboard_keeps_its_place_and_a_screen_reader_hears_who_speaks(tab, stage):
    stage.say("One.", "Two.")
    tab.ask("Hello")
    tab.button("Regenerate").click()
    expect(tab.page.get_by_role("article", name="Answer")).to_contain_text("Two.")
    expect(tab.page.get_by_role("article", name="Question")).to_have_text("Hello")
    tab.button("Earlier version").press("Enter")
    expect(tab.answers).to_have_text(["One."])
    expect(tab.button("Later version")).to_be_focused()
    tab.button("Edit").press("Enter")
    tab.page.keyboard.press("Escape")
    expect(tab.button("Edit")).to_be_focused()
    tab.titles.focus()
    for action, keys, focused in (
        ("Rename", ["x", "Enter"], tab.titles),
        ("Delete", ["Escape"], tab.titles),
        ("Delete", ["Tab", "Enter"], tab.input),
    ):
        tab.button(action).press("Enter")
        for key in keys:
            tab.page.keyboard.press(key)
        expect(focused).to_be_focused()
    expect(tab.titles).to_have_count(0)


def test_a_question_that_can_never_fit_shows_its_cause_and_spoils_no_later_one(tab, stage):
    stage.say("Fine.")
    tab.ask("§" * 9000)
    expect(tab.note).to_contain_text("maximum context length is 8192")
    expect(tab.note).to_be_in_viewport()
    expect(tab.note.get_by_role("button")).to_have_text(["Start a new chat"])
    assert said(tab.ask("short")) == ["short"]


def test_a_full_context_has_a_way_on(tab, stage):
    stage.say("1", "2", "3", "4", "5")
    a, b, c, d = (name + "§" * size for name, size in zip("abcd", (10, 10, 2000, 2500), strict=True))  # 2 tokens each
    for question in (a, b, c, d):
        tab.ask(question)
    tab.button("Leave out earlier messages").click()
    expect(tab.answers).to_have_text(["1", "2", "3", "4"])
    assert said(tab.finish()) == [d]
    expect(tab.page.locator(".first-sent p")).to_have_text(d)
    assert said(tab.ask("e")) == [d, "4", "e"]


def test_an_answer_that_fills_the_context_goes_on_once_there_is_room(tab, stage):
    stage.say("1", COUNTING * 3, " The end.")
    tab.ask("§" * 4000)
    tab.ask("Count")
    expect(tab.note).to_contain_text("context of 8192 tokens is full")
    tab.button("Leave out earlier messages").click()
    expect(tab.answers.last).to_contain_text("The end.")
    question, begun = said(tab.finish())
    assert (question, begun[:7]) == ("Count", "0 1 2 3")


def test_reasoning_has_its_own_panel_which_folds_when_the_answer_begins(tab, stage):
    stage.say_slowly(f"<think>\n**Hm.** {COUNTING}\n</think>\n\nSixty.", "Yes.")
    tab.send("How many?")
    reasoning = tab.page.locator(".reasoning").first
    expect(reasoning.locator("strong")).to_have_text("Hm.")
    with stage.frozen():
        expect(reasoning).to_be_visible()
        expect(tab.page.locator("summary")).to_have_text("Reasoning…")
    expect(tab.answers).to_have_text(["Sixty."])
    expect(reasoning).to_be_hidden()
    tab.finish()
    tab.page.click("summary")
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text(f"Hm. {COUNTING}")
    tab.page.select_option("[name=effort]", "none")
    request = tab.ask("Sure?")
    assert (request["reasoning"], request["input"][1]["type"]) == ({"effort": "none"}, "reasoning")
    expect(tab.page.locator("details").last).to_be_hidden()


def test_on_a_phone_everything_fits_and_the_panels_are_drawers(new_tab, stage):
    stage.say(f"{'w' * 200}\n\n```\n{'code ' * 60}\n```\n\n|{'column|' * 20}\n|{'-|' * 20}")
    tab = new_tab()
    tab.page.set_viewport_size({"width": 360, "height": 640})
    tab.open(stage.url).ask("x" * 200)
    assert tab.page.evaluate("[document.body.scrollWidth, scroller.scrollWidth - scroller.clientWidth]") == [360, 0]
    expect(tab.page.locator("#composer")).to_be_in_viewport(ratio=1)
    tab.page.click("#toggle-controls")
    expect(tab.page.locator("#rate")).to_be_in_viewport(ratio=0.99)
    tab.page.mouse.click(5, 300)
    tab.page.click("#toggle-chats")
    tab.page.click("#new")
    expect(tab.page.locator("#chats")).to_be_hidden()
    expect(tab.page.locator("#welcome")).to_be_visible()
