"""Files for batch jobs, and the command as a process."""

import json
import subprocess
import sys
import time


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def start(*words, command="batch", **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([sys.executable, "-m", "outlast", command, *map(str, words)], **pipes | options)


def run(*words, **options):
    job = start(*words, **options)
    said = "".join(job.communicate())
    return job.returncode, said


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(job, path, lines):
    while count_lines(path) < lines:
        assert job.poll() is None, job.communicate()
        time.sleep(0.01)
