"""What the browser keeps."""

import contextlib
import json
import secrets
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.page import COUNTING, said

pytestmark = pytest.mark.slow

FORMAT_1 = json.loads((Path(__file__).parent / "format_1.json").read_text())  # never change this file
PLANT = """([format, {localStorage: values, ...stores}]) => new Promise((resolve) => {
  Object.assign(localStorage, values);
  const request = indexedDB.open("outlast:/", format);
  request.onupgradeneeded = () => {
    for (const [name, records] of Object.entries(stores)) {
      const store = request.result.createObjectStore(name, {keyPath: "id"});
      if (name === "messages") for (const field of ["conversation", "status"]) store.createIndex(field, field);
      for (const record of records) store.put(record);
    }
  };
  request.onsuccess = () => resolve(request.result.close());
})"""
REFUSE = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
  Object.defineProperty(window, name, {get() { throw new DOMException("Access is denied.", "SecurityError"); }});
}"""


def planted(tab, stage, version):
    tab.page.goto(f"{stage.url}page/icon.svg")
    tab.page.evaluate(PLANT, [version, FORMAT_1])
    return tab.open(f"{stage.url}#c1")


def act_on(tab, title, action):
    row = tab.page.locator(".row", has_text=title)
    row.hover()
    row.get_by_role("button", name=action).click()


def saved_besides(folder, earlier):
    with contextlib.suppress(FileNotFoundError):  # a browser renames a download when it is complete
        return [each.read_text() for each in set(folder.iterdir()) - earlier]


def delete(tab, title):
    act_on(tab, title, "Delete")
    tab.page.click("#delete-dialog .danger")


def test_the_chat_the_draft_and_the_settings_outlast_a_reload(tab, stage):
    stage.say("Hi.", "Again.")
    tab.ask("Hello")
    tab.page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"Attached"})
    wait_until(lambda: tab.stored("drafts"))
    tab.set(temperature="0,7", system="Be brief.")
    tab.page.select_option("[name=theme]", "dark")
    tab.input.fill("A draft")
    tab.reload()
    expect(tab.answers).to_have_text(["Hi."])
    expect(tab.input).to_have_value("A draft")
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")
    request = tab.ask("A draft")
    assert (request["temperature"], request["instructions"], said(request)[:2]) == (0.7, "Be brief.", ["Hello", "Hi."])
    assert [part["text"] for part in said(request)[2]] == ["File: a.txt\n\nAttached\n", "A draft"]


def test_conversations_are_listed_found_renamed_saved_and_deleted(tab, stage, downloads):
    stage.say("Meow.", "Woof.")
    tab.ask("Cats")
    tab.input.fill("More on cats")
    tab.page.click("#new")
    expect(tab.answers).to_have_count(0)
    expect(tab.input).to_have_value("")
    tab.ask("Dogs")
    expect(tab.titles).to_have_text(["Dogs", "Cats"])
    tab.page.fill("#search", "cat")
    expect(tab.titles).to_have_text(["Cats"])
    tab.titles.click()
    expect(tab.answers).to_have_text(["Meow."])
    expect(tab.input).to_have_value("More on cats")
    tab.page.fill("#search", "")
    act_on(tab, "Dogs", "Rename")
    tab.page.keyboard.type("Wolves\n")
    earlier = set(downloads.iterdir())  # Playwright has no event for Firefox's download
    act_on(tab, "Wolves", "Save as Markdown")
    expected = "# Wolves\n\n## You\n\nDogs\n\n## tiny\n\nWoof.\n"
    wait_until(lambda: saved_besides(downloads, earlier) == [expected])
    delete(tab, "Cats")
    expect(tab.page.locator("#welcome")).to_be_visible()
    wait_until(lambda: {each["text"] for each in tab.stored("messages")} == {"Dogs", "Woof."})
    tab.reload()
    expect(tab.titles).to_have_text(["Wolves"])
    assert "cats" not in tab.page.evaluate("JSON.stringify(localStorage)")


def test_leaving_while_a_file_is_read_does_not_send_the_other_conversations_draft(tab, stage):
    stage.say("Meow.")
    tab.ask("Cats")
    tab.input.fill("Not ready")
    tab.page.click("#new")
    expect(tab.input).to_have_value("")
    tab.page.evaluate(
        "() => { File.prototype.arrayBuffer = () => new Promise((done) => (window.finishReading = done)); }"
    )
    tab.page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"})
    tab.send("About this file")
    tab.titles.click()
    expect(tab.input).to_have_value("Not ready")
    tab.page.evaluate("finishReading(new ArrayBuffer(0))")
    wait_until(lambda: tab.stored("drafts"))
    expect(tab.input).to_have_value("Not ready")


def test_two_tabs_share_a_conversation_and_its_running_answer(tab, new_tab, stage):
    stage.say_slowly(COUNTING, "Two.", COUNTING * 20)
    tab.send("One")
    response = tab.response_id()
    with stage.frozen():
        other = new_tab().open(tab.page.url)
        expect(other.page.locator("#stop")).to_be_visible()
    expect(other.answers).to_have_text([COUNTING])
    other.finish()
    assert said(other.ask("And two")) == ["One", COUNTING, "And two"]
    expect(tab.answers).to_have_text([COUNTING, "Two."])
    expect(tab.page.locator(".note:visible")).to_have_count(0)
    assert not stage.has_response(response)

    tab.finish()
    tab.send("Three")
    expect(other.answers.nth(2)).to_contain_text("0 1")
    delete(other, "One")
    expect(tab.page.locator("#welcome")).to_be_visible()
    wait_until(lambda: not stage.server.metrics()["vllm:num_requests_running"])
    wait_until(lambda: not any(map(tab.stored, ("messages", "conversations", "leftovers"))))


def test_format_1_opens(new_tab, stage):
    stage.say("Yes.")
    tab = planted(new_tab(), stage, 1)
    expect(tab.titles).to_have_text(["From format 1"])
    expect(tab.answers.locator("strong")).to_have_text("dot")
    expect(tab.page.locator(".reasoning")).to_have_text("It is small.")
    expect(tab.page.locator(".user img")).to_have_js_property("naturalWidth", 1)
    expect(tab.input).to_have_value("Half a thought")
    expect(tab.page.locator("#attached")).to_have_text("notes.txt")
    tab.button("Later version").click()
    expect(tab.note).to_contain_text("no longer has this answer")
    request = tab.ask("Sure?")
    assert (request["temperature"], said(request)[1]) == (0.5, "A spo")
    wait_until(lambda: not tab.stored("leftovers"))


def test_a_later_format_is_left_as_it_is(new_tab, stage):
    stage.say("Hi.")
    tab = planted(new_tab(), stage, 2)
    tab.ask("Hello")
    expect(tab.notices).to_contain_text("a later Outlast")
    assert tab.stored("messages") == sorted(FORMAT_1["messages"], key=lambda each: each["id"])


def test_without_storage_the_page_works_and_says_so(new_tab, stage):
    stage.say("Hi.", "Yes.")
    tab = new_tab()
    tab.page.add_init_script(REFUSE)
    tab.open(stage.url).set(temperature=0.5)
    tab.ask("Hello")
    request = tab.ask("Still there?")
    assert (request["temperature"], said(request)) == (0.5, ["Hello", "Hi.", "Still there?"])
    expect(tab.notices).to_contain_text("Conversations are not being saved: the browser refuses")
    expect(tab.notices).to_contain_text("Settings and drafts are not being saved")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # whose quota can be set
def test_a_full_storage_is_named_and_what_waits_is_saved_once_there_is_room(new_tab, stage):
    tab, origin = new_tab(), stage.url.rstrip("/")
    tools = tab.page.context.new_cdp_session(tab.page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 300_000})
    stage.say("Hi.", "Yes.")
    tab.open(stage.url).ask("Small")
    tab.page.click("#new")
    expect(tab.answers).to_have_count(0)
    large = {"name": "large.txt", "mimeType": "text/plain", "buffer": secrets.token_hex(400_000).encode()}
    tab.page.set_input_files("#files", large)
    tab.ask("Large")
    expect(tab.notices).to_contain_text("storage is full")
    assert said(tab.ask("Go on")) == ["Go on"]
    tools.send("Storage.overrideQuotaForOrigin", {"origin": origin})
    delete(tab, "Small")
    expect(tab.notices).to_be_empty()
    tab.reload()
    expect(tab.questions).to_have_text(["Large", "Go on"])
