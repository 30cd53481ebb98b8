"""Commands, a full context and a server's failures, through a pipe."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.launch import free_port
from outlast.cli.chat import client, conversation
from outlast.cli.chat.conversation import Turn
from outlast.cli.chat.model import Delta, Usage
from tests.support.terminal import answer, chunk, event

TOO_LONG = (400, {"message": "The prompt is too long.", "param": "prompt"})


def test_a_pipe_gets_the_answers_alone_as_they_were_written(script, piped):
    script.replies = [[chunk(reasoning_content="Hm\x1b[2J"), *answer("**One**\u2028\x1b]0;x\x07\x9b\r")]]
    out, err = piped(["Hi", "", "Again", "/exit", "never read"], "--url", script.url)
    assert (out, err) == ("**One**\u2028]0;x\nAnswer 2.\n", "Hm[2J\n")
    assert script.bodies[-1]["messages"][1]["reasoning"] == "Hm\x1b[2J"


def test_a_pipe_sends_all_but_the_commands(script, piped):
    messages = ["/etc/hosts is what?", "/no_think Hi", "/help me", "/* a comment */"]
    out, err = piped(["/help", *messages, '"""/exit"""'], "--url", script.url)
    assert script.conversation[::2] == [*messages, "/exit"]
    assert "/image PATH" in err
    assert out.count("\n") == 5


def test_ctrl_c_ends_a_pipe(script, piped, monkeypatch):
    monkeypatch.setattr(Turn, "add", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        piped(["a", "b"], "--url", script.url)
    assert len(script.bodies) == 1


def test_the_speed_leaves_out_the_wait_for_the_first_token(monkeypatch):
    turn = Turn("a")
    for now, delta in ((0, Delta()), (9, Delta(text="A")), (11, Delta("", "B", "stop", Usage(1, 5)))):
        monkeypatch.setattr(conversation, "time", SimpleNamespace(perf_counter=lambda now=now: now))
        turn.add(delta)
    assert turn.tokens_per_second == 2


def test_the_system_prompt_outlasts_clear(script, piped):
    lines = ["a", "/system Be brief.", "b", "/clear", "c", "/system", '/system ""', "/retry"]
    _, err = piped(lines, "--url", script.url, "--system-prompt=Rhyme.")
    sent = [[message["content"] for message in body["messages"]] for body in script.bodies]
    assert sent == [["Rhyme.", "a"], ["Be brief.", "a", "Answer 1.", "b"], ["Be brief.", "c"], ["c"]]
    assert err == "Be brief.\n"


def test_a_full_context_drops_the_oldest_turns_but_a_refused_message_drops_none(script, piped):
    script.replies = [*map(answer, "ABCD"), *[TOO_LONG] * 4, TOO_LONG, answer("E")]
    _, err = piped([*"abcd", "too long by itself", "e", "f"], "--url", script.url)
    assert [len(body["messages"]) for body in script.bodies[4:]] == [9, 5, 3, 1, 9, 5, 7]
    assert script.conversation == [*"cCdDeEf"]
    assert err.splitlines() == [
        "The prompt is too long.",
        "The context was full, so the model has forgotten the oldest 2 questions.",
    ]


def test_retry_makes_room_for_an_answer_that_filled_the_context(script, piped):
    script.replies = [answer("A"), answer("B"), answer("cut", "length", prompt_tokens=95)]
    _, err = piped([*"abc", "/retry"], "--url", script.url)
    assert "/retry makes room" in err
    assert script.conversation == [*"bBc"]


def test_seeds_differ_between_launches_unless_one_is_given(script, piped):
    for words in ([], [], ["--seed=0"], ["--seed=0"]):
        piped(["a", "/retry"], "--url", script.url, *words)
    seeds = [body["seed"] for body in script.bodies]
    assert len(set(seeds)) == 6
    assert seeds[4:6] == seeds[6:]


def test_several_models(script, piped):
    script.models = [{"id": "embedder", "tasks": ["embed"]}, {"id": "a"}, {"id": "b:latest"}]
    _, err = piped(["1", "/model", "/model c", "/model b", "2"], "--url", script.url)
    assert [body["model"] for body in script.bodies] == ["a", "b:latest"]
    assert script.conversation == ["1", "Answer 1.", "2"]
    assert err == "* a\n  b:latest\nThe server has no chat model 'c'. It has a, b:latest.\n"
    with pytest.raises(SystemExit, match="no chat model 'embedder'"):
        piped([], "embedder", "--url", script.url)


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", "{}/v1/chat/completions", "http://{}"])
def test_forms_of_the_url(script, piped, form, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", script.url)  # which would get whole URLs as paths, and know none of them
    assert piped(["a"], "--url", form.format(script.url.removeprefix("http://"))).out == "Answer 1.\n"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ([chunk(content="Half")], "connection to http://127.0.0.1:.* was lost"),
        ([event({"error": {"message": "No worker.\x1b[2J"}})], r"could not finish the answer: No worker.\[2J"),
        ([b"data: <html>\n\n"], "does not answer as OpenAI's API does"),
        ((503, "Busy."), "answered /v1/chat/completions with 503: Busy"),
        ((404, {"message": "Gone.", "param": "model"}), "Gone. /model lists"),
    ],
)
def test_a_failing_server_ends_a_pipe(script, piped, reply, expected):
    script.replies = [reply]
    with pytest.raises(SystemExit, match=expected):
        piped(["a", "b"], "--url", script.url)
    assert len(script.bodies) == 1


def test_a_wrong_address_is_named_without_its_password(script, piped):
    problems = {
        f"me:secret@127.0.0.1:{free_port()}": "No server answers at http://127.0.0.1:",
        f"{script.url}/other": "answered /other/v1/models with 404",
        "ftp://127.0.0.1": "--url must be an address",
        "127.0.0..1": "--url must be an address",
        "127.0.0.1:port": "--url must be an address",
    }
    for url, expected in problems.items():
        with pytest.raises(SystemExit, match=expected):
            piped([], "--url", url)


@pytest.mark.parametrize(("variable", "value"), [("ALL_PROXY", "socks://127.0.0.1"), ("SSL_CERT_FILE", "no.pem")])
def test_an_environment_that_cannot_be_used_is_named(script, piped, monkeypatch, variable, value):
    monkeypatch.setattr(client, "_LOOPBACK", ())
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match="proxy or SSL_CERT_FILE cannot be used"):
        piped([], "--url", script.url)


def test_flags_are_sent_or_refused_by_name(script, piped, tmp_path, capsys):
    piped(["a"], "--url", script.url, "--temperature=0", "--max-tokens=1k", "--default-chat-template-kwargs.a=1")
    assert script.bodies[0].items() >= {"temperature": 0, "max_tokens": 1000, "chat_template_kwargs": {"a": 1}}.items()
    (tmp_path / "c.yaml").write_text("num-threads: 2")
    refused = {"device": ["--device=auto"], "block-size": ["--block_size=8"], "num-threads": ["--config=c.yaml"]}
    for name, words in refused.items():
        with pytest.raises(SystemExit):
            piped([], "--url", script.url, *(word.replace("c.yaml", str(tmp_path / "c.yaml")) for word in words))
        assert f"--{name} has no meaning with --url" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="--api-key needs --url"):
        piped([], "--api-key=key")


@pytest.mark.slow
def test_a_chat_with_a_server_imports_no_engine(script):
    command = [sys.executable, "-X", "importtime", "-m", "outlast", "chat", "--url", script.url]
    result = subprocess.run(command, input=b"caf\xe9\n", capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert (result.stdout, script.conversation) == (b"Answer 1.\n", ["caf\ufffd"])
    assert "httpx" in imported
    assert not imported & {"outlast.engine", "numpy", "transformers", "tokenizers", "prompt_toolkit"}
