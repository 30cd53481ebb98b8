"""The same chat with real engines: in its own process, and on a server."""

import os
import subprocess
import sys

import pytest

from tests.support import SMALL_REAL_MODEL, agents, faults, puppet
from tests.support.terminal import Terminal
from tests.support.vision import REAL_VISION_MODEL, disc, saved

pytestmark = pytest.mark.slow


def run(lines, *words, **options):
    command = [sys.executable, "-m", "outlast", "chat", *map(str, words)]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True, **options)


def test_a_conversation_remembers_and_survives_a_line_that_is_too_long():
    lines = ["My name is Ada. Say hello.", "word " * 500, "", "What is my name?", "/exit", "never read"]
    result = run(lines, SMALL_REAL_MODEL, "--temperature=0", "--max-tokens=12", "--max-model-len=256")
    assert "Ada" in result.stdout.splitlines()[-1]
    assert "maximum context length is 256" in result.stderr
    assert "INFO" not in result.stdout


@pytest.mark.exhaustive
def test_reasoning_and_keys_on_a_real_server(tmp_path, piped, monkeypatch):
    with agents.serving_puppet(reasoner(tmp_path), "--api-key=key", "--max-model-len=128") as (server, actor):
        for words, problem in (([], "needs an API key"), (["--api-key=other"], "has refused the API key")):
            with pytest.raises(SystemExit, match=problem):
                piped([], "--url", server.url, *words)
        monkeypatch.setenv("VLLM_API_KEY", "key")
        actor.say("<think>\nHm.\n</think>\n\nYes.", "No.")
        out, err = piped(["a" * 50, "/image a.png", "b" * 50], "--url", server.url)
    assert out == "Yes.\nNo.\n"
    assert "Hm." in err.splitlines()
    assert "takes text only" in err
    assert "has forgotten the oldest question" in err


def reasoner(folder):
    template = "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}"
    template += "</think>{% endif %}{{ m.content }};{% endfor %}assistant:"
    agents.save_agent_model(folder, template=template)
    return folder


@pytest.mark.exhaustive
def test_a_local_model_reasons_apart_and_gets_its_reasoning_back(tmp_path):
    folder = reasoner(tmp_path)
    actor = puppet.Puppet(tmp_path / "script", agents.AutoTokenizer.from_pretrained(folder))
    actor.say("<think>\nHm.\n</think>\n\n**Yes.**", "No.")
    paths = os.pathsep.join([str(faults.INJECTION), *filter(None, [os.environ.get("PYTHONPATH")])])
    terminal = Terminal(folder, "--enable-log-requests", PYTHONPATH=paths, **{puppet.VARIABLE: str(actor.script)})
    terminal.enter("a", then="Thinking\nHm.\n\nYes.")
    terminal.enter("b", then="No.")
    assert terminal.leave() == 0
    assert "user:a;assistant:<think>Hm.</think>**Yes.**;user:b;" in terminal.text.replace("\n", "")


@pytest.mark.exhaustive
def test_each_launch_tells_another_story_unless_it_has_a_seed():
    words = [SMALL_REAL_MODEL, "--max-tokens=16", "--temperature=1"]
    stories = [run(["Tell me a story."], *words, *seed).stdout for seed in ([], [], ["--seed=1"], ["--seed=1"])]
    assert len(set(stories)) == 3
    assert stories[2] == stories[3]


@pytest.mark.exhaustive
def test_a_real_model_sees_an_image(tmp_path):
    (tmp_path / "disc.png").write_bytes(saved(disc("red")))
    words = [REAL_VISION_MODEL, "--temperature=0", "--max-tokens=30", "--mm-processor-kwargs.do_image_splitting=false"]
    assert "red" in run(["/image disc.png", "What colour is it?"], *words, cwd=tmp_path).stdout.lower()
