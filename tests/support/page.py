"""Uses the chat page as a person does, against a server whose model says what it is told."""

import contextlib
import os
from unittest import mock

import httpx
from playwright.sync_api import expect
from transformers import AutoTokenizer

from benchmarks import launch
from tests.support import faults, puppet, wait_until

HOST = (
    "lan-host"  # the browsers resolve it to loopback. Like a phone's address for the server, it is no secure context.
)
COUNTING = " ".join(map(str, range(60)))
# Notes what the page sends and what the CSP blocks, in the same way in each browser.
WITNESS = """
window.sent = [];
window.blocked = [];
const original = fetch;
window.fetch = (path, options) => {
  if (options?.body) sent.push(JSON.parse(options.body));
  return original(path, options);
};
document.addEventListener("securitypolicyviolation", (event) => blocked.push(event.blockedURI));
"""
_STORED = """name => new Promise((resolve) => {
  indexedDB.open(`outlast:${location.pathname}`).onsuccess = ({target: {result: database}}) => {
    database.transaction(name).objectStore(name).getAll().onsuccess = ({target}) => resolve(target.result);
    database.close();
  };
})"""

expect.set_options(timeout=30_000)


class Stage(contextlib.ExitStack):
    """One address, at which servers come and go. Closing it kills the server."""

    def __init__(self, folder, model):
        super().__init__()
        (folder / "faults").mkdir()
        self.model, self.port, self.faults = model, launch.free_port(), faults.Faults(folder / "faults")
        self.url = f"http://{HOST}:{self.port}/"
        self._puppet = puppet.Puppet(folder / "script", AutoTokenizer.from_pretrained(model))
        self.say = self._puppet.say

    def start(self, *arguments):
        env = os.environ | {puppet.VARIABLE: str(self._puppet.script), faults.VARIABLE: str(self.faults.folder)}
        env["PYTHONPATH"] = os.pathsep.join([str(faults.INJECTION), *filter(None, [env.get("PYTHONPATH")])])
        with mock.patch.object(launch, "free_port", return_value=self.port):
            self.server = self.enter_context(launch.launch(*arguments, "--no-speculation", env=env))

    def say_slowly(self, *replies):
        self.faults.add("dawdle", times=10**6)
        self.say(*replies)

    @contextlib.contextmanager
    def frozen(self):
        """Stops the worker, so that a running answer stays as it is."""
        (worker := self.server.worker()).suspend()
        try:
            yield
        finally:
            worker.resume()

    def has_response(self, response_id):
        return httpx.get(f"{self.server.url}/v1/responses/{response_id}").status_code != 404


class Tab:
    def __init__(self, page):
        self.page, self.input, self.notices = page, page.locator("#message"), page.locator("#notices")
        self.questions, self.answers = page.locator(".user p"), page.locator(".assistant .content")
        self.note, self.titles = page.locator(".note").last, page.locator("#list a")

    def open(self, url):
        self.page.goto(url)
        expect(self.input).to_be_enabled()
        return self

    def reload(self):
        self.page.reload()
        expect(self.input).to_be_enabled()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, **settings):
        for name, value in settings.items():
            self.page.fill(f"[name={name}]", str(value))

    def send(self, text):
        self.input.fill(text)
        self.input.press("Enter")

    def ask(self, text):
        """Returns the request, once its answer has ended."""
        count = self.answers.count()
        self.send(text)
        expect(self.answers).to_have_count(count + 1)
        return self.finish()

    def finish(self):
        expect(self.page.locator(".assistant").last).to_have_attribute("aria-busy", "false")
        return self.page.evaluate("sent.at(-1)")

    def stored(self, name):
        return self.page.evaluate(_STORED, name)

    def response_id(self):
        """Of the conversation's only answer, once it is stored."""
        return wait_until(lambda: next((each["response"] for each in self.stored("messages") if "response" in each), 0))


def said(request):
    """The texts of a request's messages."""
    return [item["content"] for item in request["input"] if "role" in item]
