"""What the tests of stored responses and batches share."""

import json

from tests.support import wait_until

SAMPLED = {"model": "m", "temperature": 1.0, "max_output_tokens": 60, "extra_body": {"ignore_eos": True}}


def text_of(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def until_text(stream):
    """Reads a stream up to its first text, and drops the connection."""
    events = []
    with stream:
        while not text_of(events):
            events.append(next(stream))
    return events


def finished(retrieve, entry):
    def ended():
        found = retrieve(entry)
        return found.status not in ("queued", "in_progress") and found

    return wait_until(ended)


def lines_of(url, bodies):
    rows = ({"custom_id": f"row {at}", "method": "POST", "url": url, "body": body} for at, body in enumerate(bodies))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def start_batch(client, url, content, **more):
    file = client.files.create(file=("rows.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **more)


def rows_in(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()] if file_id else []


def bytes_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "outlast.lock")
