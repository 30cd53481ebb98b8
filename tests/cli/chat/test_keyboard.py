"""The command on a pseudo-terminal."""

import re
import sys
import threading

import pytest

from tests.support.terminal import Terminal, answer, chunk

pytestmark = pytest.mark.slow

UP, LEFT, CTRL_C, ALT_ENTER = "\x1b[A", "\x1b[D", "\x03", "\x1b\r"


def test_editing_pasting_and_new_lines(script):
    terminal = Terminal("--url", script.url)
    terminal.wait_for_prompt()
    terminal.type("never sent")
    terminal.wait_for("never sent")
    terminal.type(CTRL_C + CTRL_C)
    terminal.enter(f"Hllo{LEFT * 3}e", then="Answer 1.")
    terminal.enter("\x1b[200~  marked\r\r/exit\r\x1b[201~", then="Answer 2.")
    terminal.enter("not\r\tmarked", then="Answer 3.")
    terminal.enter(f"one{ALT_ENTER}two", then="Answer 4.")
    terminal.enter('"""open """doc"""', then="open")
    terminal.wait_until(lambda: terminal.screen.cursor.x == 2)
    terminal.type('closed"""\r')
    terminal.wait_for("Answer 5.")
    terminal.enter("/sytsem x", then="There is no command /sytsem. Did you mean /system?")
    terminal.enter("/clear all", then="/clear takes nothing after it")
    terminal.enter("/tmp is full", then="Answer 6.")
    terminal.wait_for_prompt()
    terminal.type("/he\t")
    terminal.wait_for("> /help")
    terminal.type(CTRL_C)
    assert terminal.leave() == 0
    sent = ["Hello", "  marked\n\n/exit", "not\n\tmarked", "one\ntwo", 'open """doc"""\nclosed', "/tmp is full"]
    assert script.conversation[::2] == sent
    assert re.search(r"Answer 1\.\n5 tokens, [\d,.]+ tokens/s, 15% of the context", terminal.text)
    assert terminal.process.getecho()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the history is not under XDG_STATE_HOME")
def test_history_outlasts_a_launch_unless_it_is_off(script, tmp_path):
    for keys, words in (("kept", []), ("secret", ["--no-history"]), (UP, [])):
        terminal = Terminal("--url", script.url, *words)
        terminal.enter(keys, then="Answer")
        assert terminal.leave() == 0
    assert script.conversation == ["kept"]
    assert (tmp_path / "state/outlast/chat_history.jsonl").read_text() == '{"version": 1, "text": "kept"}\n'


def test_nothing_is_lost_to_ctrl_c_or_to_a_failing_server(script):
    def stalling(*parts):
        yield from parts
        released.wait()

    released = threading.Event()
    script.replies = [stalling(chunk(content="Partial")), stalling(), [chunk(content="Half")], (503, "Restarting.")]
    script.replies += [(503, "Still."), answer("Whole"), stalling()]
    terminal = Terminal("--url", script.url)
    terminal.enter("a", then="Partial")
    terminal.type(f"b{CTRL_C}")
    terminal.wait_for("Stopped.\n\n> b")
    terminal.type("\r")
    terminal.wait_until(lambda: len(script.bodies) == 2)
    terminal.type(CTRL_C)
    terminal.enter("c", then="was lost")
    terminal.enter("/retry", then="Restarting.")
    terminal.enter("d", then="Still.")
    terminal.enter("/retry", then="Whole")
    terminal.enter("/retry", then="")
    terminal.wait_until(lambda: len(script.bodies) == 7)
    terminal.type(CTRL_C)
    terminal.enter("e", then="Answer 8.")
    released.set()
    assert terminal.leave() == 0
    assert script.conversation == ["a", "Partial", "b", "", "c", "Half", "d", "Whole", "e"]
    assert "> a\nPartial\nStopped." in terminal.text


def test_typed_messages_with_a_piped_stdout(script, tmp_path):
    script.replies = [answer("**Plain**")]
    terminal = Terminal("--url", script.url, redirection=f"> {tmp_path}/out")
    terminal.enter("a", then="> a\n\n>")
    assert terminal.leave() == 0
    assert (tmp_path / "out").read_text() == "**Plain**\n"
