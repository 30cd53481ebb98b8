"""Codex, Claude Code and opencode, set up as docs/agents.md says, each fix a file on a model's scripted replies."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from filelock import FileLock

from outlast.frontend.tokenization.tokenizer import Tokenizer
from tests.support import published
from tests.support.agents import hermes_call, save_agent_model, serving_puppet
from tests.support.marks import conversational_templates, rendered
from tests.support.web import serving

pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")]

ROOT = Path(__file__).parents[2]
PACKAGES = {"@openai/codex": "0.177.4", "@anthropic-ai/claude-code": "2.1.358", "opencode-ai": "1.19.5"}
TASK, BEFORE, AFTER, DONE = "Fix the typo in note.txt.", "Helo, world", "Hello, world", "The typo is fixed."
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch\n"
KNOWN_TO_CODEX = "gpt-5.5"  # under such a name it also sends a custom tool, and defers its namespaces
NO_OTHER_TRAFFIC = {
    **dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"),
    **{f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")},
    "npm_config_offline": "true",
}
CODEX = ["codex", "exec", "--skip-git-repo-check", "--sandbox=workspace-write", "-ccheck_for_update_on_startup=false"]
CODEX += ["-canalytics.enabled=false", "-cfeedback.enabled=false", "-cfeatures.plugins=false"]


def script_of(agent, path):
    """Returns the agent's command, and the calls that the model makes."""
    read, goal = ("exec_command", {"cmd": "cat note.txt"}), ("goals__get_goal", {})
    return {
        "codex": (CODEX, [read, goal, ("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"})]),
        "codex with a custom tool": (
            [*CODEX, f"--model={KNOWN_TO_CODEX}"],
            [read, ("tool_search", {"query": "goal"}), goal, ("apply_patch", {"input": PATCH})],
        ),
        "claude": (
            ["claude", "--permission-mode=acceptEdits", "--print"],
            [
                ("Read", {"file_path": path}),
                ("ToolSearch", {"query": "select:CronList", "max_results": 1}),
                ("CronList", {}),
                ("Edit", {"file_path": path, "old_string": BEFORE, "new_string": AFTER}),
            ],
        ),
        "opencode": (
            ["opencode", "run", "--title=Typo"],  # or a request for a title takes one of the replies
            [("read", {"filePath": path}), ("edit", {"filePath": path, "oldString": BEFORE, "newString": AFTER})],
        ),
    }[agent]


def qwen_call(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"Hm.\n</think>\n\nOne moment.\n\n<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def harmony_call(name, arguments):
    call = f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}"
    return f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{call}"


# A published template, its control tokens, how its model calls a tool, and what precedes its answer.
FAMILIES = {
    "Qwen3.5-4B": (("<think>", "</think>", "<tool_call>", "</tool_call>"), qwen_call, "Hm.\n</think>\n\n"),
    "openai-gpt-oss-120b": (
        ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"),
        harmony_call,
        "<|channel|>final<|message|>",
    ),
    "google-gemma-2-2b-it": (
        ("<start_of_turn>", "<end_of_turn>"),
        lambda name, arguments: hermes_call(name, json.dumps(arguments)),
        "",
    ),
}


@pytest.fixture(scope="module")
def programs():
    folder = ROOT / "build" / "agents"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        manifests = {name: folder / "node_modules" / name / "package.json" for name in PACKAGES}
        if {
            name: path.exists() and json.loads(path.read_text())["version"] for name, path in manifests.items()
        } != PACKAGES:
            pinned = [f"{name}@{version}" for name, version in PACKAGES.items()]
            subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *pinned], check=True)
    return folder / "node_modules" / ".bin"


@pytest.fixture(scope="module", params=FAMILIES)
def stage(request, tmp_path_factory):
    folder, (markers, *speech) = tmp_path_factory.mktemp("family"), FAMILIES[request.param]
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}  # the prompts are long
    save_agent_model(
        folder, markers, published.chat_templates()[request.param], max_position_embeddings=131072, **shape
    )
    with serving_puppet(folder, "--served-model-name", "local", KNOWN_TO_CODEX) as (server, actor):
        yield server, actor, *speech


def set_up(home, url):
    """Writes the files that the docs show."""
    files = re.findall(r"in `~/(\S+)`.*\n\n```\w+\n([^`]+)```", (ROOT / "docs" / "agents.md").read_text())
    assert len(files) == len(PACKAGES)
    for name, text in files:
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text.replace("http://127.0.0.1:8000", url))


def run(command, home, server):
    """Returns what the agent printed, and its requests with their responses. It can reach nothing but the server."""
    exchanges = []

    def relay(request):
        if not request.path.startswith("/v1/"):  # which is how it would ask its proxy for another host
            return 403, {}, b""
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        headers = {"Content-Type": "application/json"}
        response = httpx.request(request.command, server.url + request.path, content=body, headers=headers, timeout=200)
        exchanges.append((body, response))
        return response.status_code, {"Content-Type": response.headers["Content-Type"]}, response.content

    with serving(relay) as url:
        set_up(home, url)
        env = {"PATH": os.environ["PATH"], "HOME": home, "HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
        options = {"cwd": home / "project", "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 240}
        ended = subprocess.run([*command, TASK], env=env | NO_OTHER_TRAFFIC, text=True, check=False, **options)
    assert [response.text for _, response in exchanges if response.is_error] == []
    assert ended.returncode == 0, ended.stderr
    return ended.stdout, exchanges


def usage_of(response):
    """Returns the prompt's tokens, and how many of them were cached."""
    found = {name: int(count) for name, count in re.findall(r'"(\w+)_tokens":(\d+)', response.text)}
    if "cache_read_input" in found:
        return found["input"] + found["cache_read_input"], found["cache_read_input"]
    return found.get("prompt") or found["input"], found["cached"]


@pytest.fixture(scope="module")
def templates(tiny):
    return (tokenizer := Tokenizer(tiny)), conversational_templates(tokenizer)


@pytest.mark.parametrize("agent", ["codex", "codex with a custom tool", "claude", "opencode"])
def test_an_agent_reads_a_file_and_edits_it(programs, stage, templates, tmp_path, agent):
    server, actor, call, before_answer = stage
    (note := tmp_path / "project" / "note.txt").parent.mkdir()
    note.write_text(f"{BEFORE}\nA second line\n")
    (program, *arguments), calls = script_of(agent, str(note))
    actor.say(*itertools.starmap(call, calls), before_answer + DONE)

    printed, exchanges = run([programs / program, *arguments], tmp_path, server)

    assert (note.read_text(), printed.strip()[-len(DONE) :]) == (f"{AFTER}\nA second line\n", DONE)
    assert len(exchanges) == len(calls) + 1
    assert not re.search(rb"unsupported (custom tool )?call|tool_use_error", exchanges[-1][0])
    usages = [usage_of(response) for _, response in exchanges]
    for (earlier, _), (_, cached) in itertools.pairwise(usages):
        assert cached >= 0.95 * earlier, usages
    print(f"Tokens in each prompt, and cached: {usages}")
    if call is qwen_call:  # the richest history, with reasoning and text beside each call
        check_on_every_template(exchanges[-2:], *templates)


def check_on_every_template(exchanges, tokenizer, templates):
    route = exchanges[0][1].url.path.split("/")[2]
    for name, template in templates.items():
        earlier, later = (rendered(route, json.loads(body), tokenizer, template).text for body, _ in exchanges)
        assert all(text in later for text in (TASK, "A second line", "One moment.")), name
        assert "billing-header" not in later, name
        assert later.startswith(earlier[: len(earlier) * 95 // 100]), name
