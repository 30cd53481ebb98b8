"""Every release must open what an earlier one has stored, and go on with it."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from tests.support.stored import finished, rows_in, text_of

pytestmark = pytest.mark.slow


def test_format_1(serve, folder):
    (folder / "requests").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "requests/requests.sqlite")) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
        [batch], _, _, _, [first], [second] = db.execute("SELECT id FROM entries ORDER BY id")
    with serve(api_key=["key"]) as client:
        events = list(client.responses.retrieve(second, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[-1].response.output_text, events[-1].response.usage.output_tokens) == (text_of(events), 9)
        texts = [item.content[0].text for item in client.responses.input_items.list(second, order="asc")]
        assert texts == ["One", client.responses.retrieve(first).output_text, "Two"]
        batch = finished(client.batches.retrieve, batch)
        for file in (batch.input_file_id, batch.output_file_id):
            assert [row["custom_id"] for row in rows_in(client, file)] == ["row 0", "row 1"]
        assert batch.usage.output_tokens == 11
