"""Jobs as the release with format 1 left them. jobs_format_1.json holds what it wrote, and never changes."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from outlast import InvalidInputError, run_batch
from tests.support.jobs import read_rows

pytestmark = pytest.mark.slow
JOBS = json.loads(Path(__file__).with_name("jobs_format_1.json").read_text())


@pytest.fixture
def restore(tiny, tmp_path):
    def job(name):
        stored, source, output = JOBS[name], tmp_path / name, tmp_path / "out.jsonl"
        source.write_bytes(stored["input"].encode(stored["options"].get("encoding", "utf-8")))
        output.write_text("".join(stored["output"]))
        words = {"input_file": source, "output_file": output, "model": tiny, "max_tokens": 3, **stored["options"]}
        run_batch(**words | {"output_file": tmp_path / "fresh"})
        with contextlib.closing(sqlite3.connect(f"{output}.state")) as db, db:
            db.executescript("".join(stored["state"]))
            db.execute("ATTACH ? AS fresh", [f"{tmp_path}/fresh.state"])
            for key in ("$.model", "$.tokenizer"):  # their files differ with the version of transformers
                today = "SELECT json_extract(identity, :key) FROM fresh.job"
                db.execute(f"UPDATE main.job SET identity = json_set(identity, :key, ({today}))", {"key": key})
        return words

    return job


@pytest.mark.parametrize(("name", "kept"), [("columns.jsonl", [0, 2, 4]), ("quotes.tsv", [0]), ("sheet.txt", [])])
def test_just_the_rows_that_are_now_read_differently_are_answered_again(restore, tmp_path, name, kept):
    summary = run_batch(**(job := restore(name)))
    old, fresh = list(map(json.loads, JOBS[name]["output"])), read_rows(tmp_path / "fresh")
    assert read_rows(job["output_file"]) == [old[at] if at in kept else row for at, row in enumerate(fresh)]
    assert summary.computed_rows == len(fresh) - len(kept)
    assert read_rows(tmp_path / "out.format-1.jsonl") == old
    assert run_batch(**job).computed_rows == 0


def test_the_reasoning_parser_that_was_not_recorded_is_found_from_the_output(restore, tmp_path):
    job, lines = restore("reasoning.csv"), JOBS["reasoning.csv"]["output"]
    job["output_file"].write_text(lines[0])
    with pytest.raises(InvalidInputError, match="--reasoning-parser has changed"):
        run_batch(**job | {"reasoning_parser": None})
    assert run_batch(**job).computed_rows == 1
    assert read_rows(job["output_file"]) == [json.loads(lines[0]), read_rows(tmp_path / "fresh")[1]]
    assert not list(tmp_path.glob("*format-1*"))
