"""`outlast batch --replicas`, on a real Ray cluster, against the same job in one process."""

import psutil
import pytest

from benchmarks.launch import replicas_under
from tests.support import jobs, wait_until

pytestmark = pytest.mark.exhaustive

ROWS = [{"prompt": f"Row {at}"} if at % 50 else "{not json" for at in range(1, 400)]
FLAGS = ("--max-tokens=24", "--max-num-seqs=8", "--seed=7")


@pytest.fixture
def words(tiny, tmp_path):
    return (jobs.write_rows(tmp_path / "in.jsonl", ROWS), f"--model={tiny}", *FLAGS, "-o")


@pytest.fixture
def expected(words, tmp_path):
    status, _ = jobs.run(*words, tmp_path / "alone.jsonl")
    assert jobs.count_lines(tmp_path / "alone.jsonl") == len(ROWS)
    return status, (tmp_path / "alone.jsonl").read_bytes()


def test_a_killed_replica_changes_no_byte(words, expected, tmp_path, faults):
    faults.add("dawdle", times=10**6)
    job = jobs.start(*words, out := tmp_path / "out.jsonl", "--replicas=2")
    jobs.wait_for_lines(job, out, 20)
    wait_until(lambda: len(replicas_under(psutil.Process(job.pid))) == 2)
    replicas_under(psutil.Process(job.pid))[0].kill()
    assert jobs.count_lines(out) < len(ROWS)
    faults.clear()
    said = job.communicate()
    assert (job.returncode, out.read_bytes()) == expected, said


@pytest.mark.parametrize(("first", "then"), [(["--replicas=2"], []), ([], ["--replicas=2"])])
def test_a_killed_job_resumes_with_or_without_replicas(words, expected, tmp_path, faults, first, then):
    faults.add("dawdle", times=10**6)
    job = jobs.start(*words, out := tmp_path / "out.jsonl", *first)
    jobs.wait_for_lines(job, out, 20)
    job.kill()
    job.communicate()
    assert jobs.count_lines(out) < len(ROWS)
    faults.clear()
    status, said = jobs.run(*words, out, *then)
    assert (status, out.read_bytes()) == expected, said
