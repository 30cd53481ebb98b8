"""`outlast batch` as a real process, under real signals."""

import os
import pty
import re
import resource
import signal
import termios

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from outlast import SamplingParams
from tests.support import jobs

pytestmark = pytest.mark.slow
ROWS = 1000


@pytest.fixture(scope="module")
def calm(tiny, tmp_path_factory):
    """A job's arguments, and its output when nothing disturbs it."""
    folder = tmp_path_factory.mktemp("calm")
    rows = [{"id": at, "prompt": f"Row {at}", "max_tokens": 1 + at * 7 % 60} for at in range(ROWS)]
    words = [jobs.write_rows(folder / "in.jsonl", rows), "--model", tiny, "--max-num-seqs", 8, "--temperature", 1]
    status, said = jobs.run(*words, "-o", folder / "out")
    assert (status, "1,000 rows, 1,000 answered, 0 failed" in said) == (0, True)
    assert [row["id"] for row in jobs.read_rows(folder / "out")] == list(range(ROWS))
    return words, (folder / "out").read_bytes()


def computed(said):
    return int(re.search(r"This run: ([\d,]+) rows", said)[1].replace(",", ""))


@pytest.mark.linux
def test_signals_and_a_full_disk_leave_the_output_of_a_calm_run(calm, tmp_path):
    (words, expected), output = calm, tmp_path / "out"
    for fault in (signal.SIGKILL, signal.SIGINT, "full", signal.SIGTERM, signal.SIGKILL):
        lines, job = jobs.count_lines(output), jobs.start(*words, "-o", output)
        jobs.wait_for_lines(job, output, lines + 1)
        if fault == "full":
            resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (output.stat().st_size + 1000,) * 2)
        else:
            os.killpg(job.pid, fault)
        said = job.communicate()[1]
        assert "Traceback" not in said
        assert job.returncode == {"full": 1, signal.SIGKILL: -9}.get(fault, 130)
        assert fault == signal.SIGKILL or "same command resumes" in said
        assert expected.startswith(output.read_bytes())
    lines, (status, said) = jobs.count_lines(output), jobs.run(*words, "-o", output)
    assert (status, output.read_bytes()) == (0, expected)
    assert computed(said) <= ROWS - lines
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.state"]


def test_a_second_job_is_refused_and_an_input_that_changes_stops_the_first(calm, tmp_path):
    (words, expected), source, output = calm, tmp_path / "in.jsonl", tmp_path / "out"
    source.write_bytes(words[0].read_bytes())
    job = jobs.start(source, *words[1:], "-o", output)
    jobs.wait_for_lines(job, output, 1)
    job.send_signal(signal.SIGSTOP)
    status, said = jobs.run(*words, "-o", output, "--overwrite")
    source.write_text("")
    job.send_signal(signal.SIGCONT)
    assert (status, "Another job is writing" in said) == (1, True)
    assert "changed while the job was reading it" in job.communicate()[1]
    assert expected.startswith(output.read_bytes())


@pytest.mark.exhaustive
def test_rows_behind_a_long_one_finish_on_disk_and_are_not_computed_again(tiny, tmp_path):
    rows = [{"prompt": "Long", "max_tokens": 15000, "ignore_eos": True}] + [{"prompt": "Short", "max_tokens": 1}] * 200
    words = [jobs.write_rows(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out", "--model", tiny, "--max-num-seqs=4"]
    words += ['--hf-overrides={"max_position_embeddings": 32768}']
    terminal, its_end = pty.openpty()
    termios.tcsetwinsize(its_end, (24, 100))
    job, shown = jobs.start(*words, stderr=its_end), b""
    os.close(its_end)
    while not re.search(rb"200/201 rows, [\d,.]+ tokens/s, 0 errors, [\d:]+ left", shown):
        shown += os.read(terminal, 4096)
    job.kill()
    job.communicate()
    os.close(terminal)
    assert jobs.count_lines(tmp_path / "out") == 0
    assert (computed(jobs.run(*words)[1]), jobs.count_lines(tmp_path / "out")) == (1, 201)


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


@pytest.mark.parametrize("as_vllm", [False, True])
def test_openais_format_is_answered_in_its_own_form(tiny, llm, tmp_path, as_vllm):
    messages = [{"role": "user", "content": "Hello"}]
    rows = [
        request("chat", model=tiny, messages=messages, max_completion_tokens=5, temperature=0, logprobs=True),
        request("text", "/v1/completions", prompt="Hello", n=2),
        request("other", model="gpt-4o-mini", messages=messages),
        request("streams", messages=messages, stream=True),
        request("embeds", "/v1/embeddings", input="Hello"),
        request("wrong", messages=messages, top_p=7),
        "{broken",
    ]
    source, output = jobs.write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out"
    words = ["--input-file", source, "--output-file", output, "--model", tiny, "--max-tokens=3"]
    module = ["python", "-m", "vllm.entrypoints.openai.run_batch"]
    status, said = jobs.run(*module, *words, command="run") if as_vllm else jobs.run(*words)
    assert (status, "--retry-errors" in said) == (3, True)
    out = jobs.read_rows(output)
    assert [row["custom_id"] for row in out] == [*(row["custom_id"] for row in rows[:-1]), None]
    assert [row["response"]["status_code"] for row in out] == [200, 200, 404 if as_vllm else 200, 400, 400, 400, 400]
    [choice] = ChatCompletion.model_validate(out[0]["response"]["body"]).choices
    [direct] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=5), use_tqdm=False)
    assert (choice.message.content, len(choice.logprobs.content), out[0]["error"]) == (direct.outputs[0].text, 5, None)
    assert Completion.model_validate(out[1]["response"]["body"]).usage.completion_tokens == 6
    for number, cause in ((4, "stream"), (5, "cannot embed"), (6, "top_p"), (7, "JSON")):
        assert re.match(f"Line {number}: .*{cause}", out[number - 1]["error"]["message"])

    output.write_bytes(b"")
    jobs.run(*module, *words, command="run") if as_vllm else jobs.run(*words)
    assert jobs.read_rows(output)[1]["response"]["body"]["choices"] == out[1]["response"]["body"]["choices"]


def test_an_error_that_the_locale_cannot_show_is_escaped(tiny, tmp_path):
    source = jobs.write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "temperature": "é"}])
    status, said = jobs.run(
        source, "-o", tmp_path / "out", "--model", tiny, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (status, "got '\\xe9'" in said) == (3, True)
