"""A corpus is opened first as prompts, and is still read through only once."""

import pytest

from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.jobs.dataset import Dataset
from outlast.jobs.job import _open_dataset
from outlast.jobs.options import BatchOptions

FILES = {
    "no_prompts.jsonl": ('{"text": "a"}\n{"text": "b"}\n{"text": "c", "id": 3}\n', 1),
    "also_prompts.csv": ("id,query\n1,a\n2,b\n3,c\n", 1),
    "lines.txt": ("a\nb\nc\n", 1),
    "table_only_as_a_corpus.txt": ("id\ttext\n1\ta\n2\tb\n3\tc\n", 3),
}


@pytest.mark.parametrize("name", FILES)
def test_the_second_opening_agrees_with_a_scan_of_its_own(tmp_path, monkeypatch, name):
    (text, rows_noted_again), options = FILES[name], BatchOptions()
    (path := tmp_path / name).write_text(text)
    alone, note, noted = Dataset(path, options, is_corpus=True), Dataset._note, []
    monkeypatch.setattr(Dataset, "_note", lambda self, row: (noted.append(self.is_corpus), note(self, row)))
    monkeypatch.setattr(settings, "tasks_of", lambda _: ("embed",))
    if not (dataset := _open_dataset(path, EngineArgs(), options, scans := {})).is_corpus:
        dataset = Dataset(path, options, is_corpus=True, scans=scans)
    assert (dataset.size, dataset.columns, noted.count(True)) == (3, alone.columns, rows_noted_again)
