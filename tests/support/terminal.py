"""A terminal emulator around `outlast chat`, and a server that gives the answers that a test has written."""

import contextlib
import json
import os
import sys
import time

import pexpect
import pyte

from tests.support import web


class Screen:
    """What a person would see, with everything that has scrolled off the top."""

    def __init__(self, columns=60, rows=12):
        self.screen = pyte.HistoryScreen(columns, rows, history=100_000)
        self.feed = pyte.Stream(self.screen).feed

    @property
    def rows(self):
        rows = [*self.screen.history.top, *(self.screen.buffer[at] for at in range(self.screen.lines))]
        return [[row[column] for column in range(self.screen.columns)] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows).strip("\n")

    def cell_of(self, word):
        row = next(row for row in self.rows if word in "".join(cell.data for cell in row))
        return row["".join(cell.data for cell in row).index(word)]


class Terminal(Screen):
    def __init__(self, *words, redirection="", **variables):
        super().__init__(80, 16)
        command = ["-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "outlast", "chat", *map(str, words)]
        env = os.environ | {"TERM": "xterm"} | variables
        self.process = pexpect.spawn("sh", command, env=env, dimensions=(16, 80), encoding="utf-8")
        self.process.delaybeforesend = None
        self.screen.write_process_input = self.type = self.process.send  # it reports the cursor's position when asked

    def wait_until(self, condition):
        deadline = time.monotonic() + 60  # to end a failing test
        while not condition():
            assert time.monotonic() < deadline, self.text
            with contextlib.suppress(pexpect.TIMEOUT):
                self.feed(self.process.read_nonblocking(1 << 16, 0.02))

    def wait_for(self, text):
        self.wait_until(lambda: text in self.text)

    def wait_for_prompt(self):
        self.wait_until(lambda: self.text.endswith("Ctrl-D leaves."))

    def enter(self, keys, then):
        """Types at the next prompt, and presses Enter once the keys have shown."""
        self.wait_for_prompt()
        self.type(keys)
        self.wait_until(lambda: not self.text.endswith("Ctrl-D leaves."))
        self.type("\r")
        self.wait_for(then)

    def leave(self):
        self.wait_for_prompt()
        self.type("\x04")
        self.process.expect(pexpect.EOF)
        return self.process.wait()


def chunk(finish_reason=None, **delta):
    return event({"choices": [{"delta": delta, "finish_reason": finish_reason}]})


def event(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def answer(text, finish_reason="stop", prompt_tokens=10):
    usage = {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 5}}
    return [chunk(content=text), chunk(finish_reason), event(usage), b"data: [DONE]\n\n"]


class Script:
    """Each request takes the next of `replies`: a stream's parts, or a status and an error."""

    def __init__(self):
        self.replies, self.bodies, self.capabilities = [], [], ["completion"]
        self.models = [{"id": "first", "max_model_len": 100}]

    def __call__(self, request):
        body = json.loads(request.rfile.read(int(request.headers.get("Content-Length", 0))) or "{}")
        if request.path != "/v1/chat/completions":
            known = {"/v1/models": {"data": self.models}, "/api/show": {"capabilities": self.capabilities}}
            return (200, {}, json.dumps(known[request.path]).encode()) if request.path in known else (404, {}, b"<p>")
        self.bodies.append(body)
        reply = self.replies.pop(0) if self.replies else answer(f"Answer {len(self.bodies)}.")
        return (
            (reply[0], {}, json.dumps({"error": reply[1]}).encode()) if isinstance(reply, tuple) else (200, {}, reply)
        )

    @property
    def conversation(self):
        """The contents of the last request's messages."""
        return [message["content"] for message in self.bodies[-1]["messages"]]


@contextlib.contextmanager
def scripted_server():
    with web.serving(script := Script()) as script.url:
        yield script
