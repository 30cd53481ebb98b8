"""Real servers on one state folder, ended by real signals in the middle of a stream."""

import contextlib
import os
import signal
import subprocess

import openai
import pytest
from transformers import AutoTokenizer

from benchmarks.launch import launch, serve_command
from tests.support import puppet
from tests.support.agents import NOTE, hermes_call, save_agent_model
from tests.support.stored import text_of

pytestmark = pytest.mark.slow

THOUGHT, ARGUMENTS = (
    "Zürich is wet, and so a note is due.",
    '{"text": "Take an umbrella, and take another for a friend."}',
)
REPLY = f"<think>\n{THOUGHT}\n</think>\n\nOne moment.\n{hermes_call('note', ARGUMENTS)}"


def test_reasoning_and_a_call_outlast_sigterm_and_sigkill(tmp_path, folder, faults, monkeypatch):
    model = save_agent_model(tmp_path / "model")
    actor = puppet.Puppet(tmp_path / "script", AutoTokenizer.from_pretrained(model))
    monkeypatch.setenv(puppet.VARIABLE, str(actor.script))
    faults.add("dawdle", times=10_000)
    flags, events = [model, f"--state-dir={folder}", "--shutdown-timeout=600", "--no-speculation"], []

    @contextlib.contextmanager
    def streaming_until(kind):
        actor.say(REPLY)
        with (
            launch(*flags, start_new_session=True) as server,
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", _strict_response_validation=True) as client,
        ):
            if events:
                stream = client.responses.retrieve(events[0].response.id, stream=True, starting_after=len(events) - 1)
            else:
                tools = [{"type": "function", "name": "note", "parameters": NOTE, "strict": False}]
                stream = client.responses.create(model="", input="Rain?", tools=tools, background=True, stream=True)
            while not (events and events[-1].type == kind):
                events.append(next(stream))
            yield server, stream

    with streaming_until("response.reasoning_text.delta") as (server, stream):
        server.process.terminate()
        with pytest.raises(openai.APIError, match="starting_after"):
            events += stream
        assert server.process.wait() == 0
    with streaming_until("response.function_call_arguments.delta") as (server, _):
        os.killpg(server.process.pid, signal.SIGKILL)
    with streaming_until("response.completed"):
        second = subprocess.run(serve_command(0, *flags), capture_output=True, text=True)
    assert (second.returncode, "Another Outlast is using" in second.stderr) == (1, True)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, _, call = events[-1].response.output
    [announced] = (each.item for each in events if each.type.endswith("item.added") and each.item.type == call.type)
    assert (thought.content[0].text, text_of(events), call.call_id) == (THOUGHT, "One moment.", announced.call_id)
    assert (
        "".join(each.delta for each in events if each.type.endswith("arguments.delta")) == call.arguments == ARGUMENTS
    )
