"""The output and its state, with no engine."""

import contextlib
import itertools
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from outlast import InvalidInputError, OutputError
from outlast.jobs.answer import Answer
from outlast.jobs.options import BatchOptions
from outlast.jobs.resume.output import open_output
from outlast.jobs.resume.state import State

IDENTITY = {"input": "abc", "temperature": 0.5}
ROWS = 9


def line(row, failed=False):
    return b'{"row": %d, "%s": ""}\n' % (row, b"error" if failed else b"response")


class Upgrade:
    """Finds the given rows stale."""

    def __init__(self, *stale):
        self.stale = lambda lines: (row for row, _ in lines if row in stale)
        self.kept = lambda lines: (each for each in lines if each[0] not in stale)
        self.reasoning_differs = lambda kept: False


def run(path, *, failing=(), computed=None, stale=(), **options):
    """Rows finish out of order, two at a time."""
    with open_output(path, Path(__file__), BatchOptions(**options)) as output:
        output.check(IDENTITY, Upgrade(*stale))
        output.begin(IDENTITY)
        rows = list(filter(output.needs, range(ROWS)))
        random.Random(0).shuffle(rows)
        for pair in (rows[at : at + 2] for at in range(0, len(rows), 2)):
            output.hold([(row, Answer(line(row, row in failing), "bad" if row in failing else None)) for row in pair])
            (computed if computed is not None else []).extend(pair)
            output.append_ready()
        return output.finish()


WHOLE = b"".join(map(line, range(ROWS)))


class Cut(BaseException):
    pass


@contextlib.contextmanager
def cut_at(step):
    """Stops the job before its nth change to the disk."""
    steps = itertools.count()

    def guarded(real):
        def call(*arguments, **options):
            if next(steps) == step:
                raise Cut
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Cut):
        for owner, name in [
            (State, "begin"),
            (State, "hold"),
            (State, "mark_written"),
            (State, "drop_held"),
            (State, "hold_again"),
            (State, "forget_written_from"),
            (os, "truncate"),
            (os, "fsync"),
            (Path, "replace"),
        ]:
            patch.setattr(owner, name, guarded(getattr(owner, name)))
        yield


@pytest.mark.parametrize("retrying", [False, True])
def test_a_job_cut_at_any_step_ends_the_same_and_computes_no_row_twice(tmp_path, retrying):
    for step in itertools.count():
        path, computed, was_cut = tmp_path / f"{step}.jsonl", [], True
        if retrying:
            assert run(path, failing={0, 4, 5, 8}) == (4, "bad")
        with cut_at(step):
            run(path, computed=computed, retry_errors=retrying)
            was_cut = False
        assert run(path, computed=computed, retry_errors=retrying) == (0, None)
        assert path.read_bytes() == WHOLE
        assert sorted(computed) == ([0, 4, 5, 8] if retrying else list(range(ROWS)))
        if not was_cut:
            break
    assert step > 6


@pytest.mark.parametrize(
    ("left", "lost"),
    [
        (WHOLE[:-1], 1),
        (WHOLE[:-9], 1),
        (WHOLE[: -len(line(0)) - 3], 2),
        (WHOLE + b'{"row', 0),
        (WHOLE[:-9] + bytes(99), 1),
        (b"", ROWS),
    ],
    ids=["newline", "half a line", "more", "extra", "zeros", "all"],
)
def test_a_torn_end_is_written_again(tmp_path, left, lost):
    run(path := tmp_path / "out.jsonl")
    path.write_bytes(left)
    run(path, computed=(computed := []))
    assert (path.read_bytes(), len(computed)) == (WHOLE, lost)


@pytest.mark.parametrize(
    "content",
    [b"my notes", b'{"mine": 1}', WHOLE.replace(b"3", b"7"), WHOLE + b"{}\n", WHOLE[len(line(0)) :]],
    ids=range(5),
)
@pytest.mark.parametrize("has_state", [False, True])
def test_what_the_job_did_not_write_is_left_alone(tmp_path, content, has_state):
    path = tmp_path / "out.jsonl"
    if has_state:
        run(path)
    path.write_bytes(content)
    with pytest.raises(InvalidInputError, match="did not write" if has_state else "has no out.jsonl.state"):
        run(path)
    assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (content, 1 + has_state)
    run(path, overwrite=True)
    assert path.read_bytes() == WHOLE


def test_a_state_that_is_damaged_or_from_a_later_release_is_refused(tmp_path):
    run(path := tmp_path / "out.jsonl")
    with contextlib.closing(sqlite3.connect(f"{path}.state")) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(InvalidInputError, match="format 3, from a later Outlast"):
        run(path)
    Path(f"{path}.state").write_text("not a database" * 100)
    with pytest.raises(InvalidInputError, match="is damaged"):
        run(path)
    assert run(path, overwrite=True) == (0, None)


def test_a_second_job_is_refused_under_any_name_even_with_overwrite(tmp_path):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "out.jsonl")
    with open_output(path, Path(__file__), BatchOptions()), pytest.raises(InvalidInputError, match="Another job"):
        run(link, overwrite=True)


def test_an_output_that_changes_under_the_job_stops_it(tmp_path):
    with open_output(path := tmp_path / "out.jsonl", Path(__file__), BatchOptions()) as output:
        output.begin(IDENTITY)
        path.write_text("mine")
        with pytest.raises(OutputError, match="Another program"):
            output.append_ready()


def test_the_input_and_a_device_are_no_outputs(tmp_path):
    source = Path(shutil.copy(__file__, tmp_path))
    for path, cause in ((source, "is the input"), (Path(os.devnull), "must be a file")):
        with pytest.raises(InvalidInputError, match=cause), open_output(path, source, BatchOptions(overwrite=True)):
            pass


def begun_in_format_1(path):
    path.write_bytes(line(0) + line(1, failed=True))
    with contextlib.closing(sqlite3.connect(f"{path}.state")) as db:
        db.executescript(Path(__file__).with_name("state_format_1.sql").read_text())
    return path


def test_a_state_of_format_1_resumes(tmp_path):
    path = begun_in_format_1(tmp_path / "out.jsonl")
    assert run(path, computed=(computed := []), retry_errors=True) == (0, None)
    assert (path.read_bytes(), sorted(computed)) == (WHOLE, [1, 2, 4, 5, 6, 7, 8])


def test_an_upgrade_cut_at_any_step_computes_just_the_stale_rows_again_and_keeps_the_old_output(tmp_path):
    for step in range(10):
        path, computed = begun_in_format_1(tmp_path / f"{step}.jsonl"), []
        before = path.read_bytes()
        with cut_at(step):
            run(path, computed=computed, stale=(0, 3))
        assert run(path, computed=computed, stale=(0, 3)) == (1, "bad")
        assert path.read_bytes() == WHOLE.replace(line(1), line(1, failed=True))
        assert sorted(computed) == [0, *range(2, ROWS)]
        assert (tmp_path / f"{step}.format-1.jsonl").read_bytes() == before
