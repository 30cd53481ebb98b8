"""Reads a conversation from its stored responses. Each holds only its own turn, so deleting one deletes that text."""

import re
from typing import Any

import msgspec

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.protocols.openai.responses import Json
from outlast.stored.errors import MissingError
from outlast.stored.tables import Tables

_PREVIOUS = "previous_response_id"
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_(in)?\d+")  # which holds its response's id


def history(tables: Tables, last: str | None, owner: str, max_bytes: int) -> tuple[list[str], list[Json]]:
    """Returns the ids of the responses up to `last`, and their input and output items in order."""
    ids, turns, size = list[str](), list[list[Json]](), 0
    while last:
        if tables.is_open("response", last, owner, _PREVIOUS):
            raise InvalidInputError(f"The response {last} is still running. Wait for it, or cancel it.", _PREVIOUS)
        given, output = tables.get(last, "input"), tables.get(last, "output")
        if (size := size + len(given) + len(output)) > max_bytes:
            raise InvalidInputError(f"The conversation is larger than the limit of {max_bytes:,} bytes.", _PREVIOUS)
        ids.append(last)
        turn = msgspec.json.decode(given)
        turns.append(_named(last, turn["items"]) + msgspec.json.decode(output))
        last = turn["previous"]
    return ids, [item for turn in reversed(turns) for item in turn]


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or not (item.get("type") or "role" in item)


def resolved(tables: Tables, items: list[Json], owner: str, max_bytes: int) -> list[Json]:
    """Replaces each item reference with the item."""
    known, found, size = dict[str, Json](), list[Json](), 0
    for item in items:
        if is_reference(item):
            item_id = checks.text("input", item.get("id"))
            if item_id not in known and (match := _ITEM_ID.fullmatch(item_id)):
                own = _items_of(tables, f"resp_{match[1]}", owner, of_input=bool(match[2]))
                known |= {str(each["id"]): each for each in own}
            if item_id not in known:
                raise MissingError("item", item_id, "input")
            item = known[item_id]
            if (size := size + len(msgspec.json.encode(item))) > max_bytes:
                raise InvalidInputError(f"The input is larger than the limit of {max_bytes:,} bytes.", "input")
        found.append(item)
    return found


def _items_of(tables: Tables, entry: str, owner: str, *, of_input: bool) -> list[Json]:
    is_running = tables.is_open("response", entry, owner, "input")
    if of_input:
        return _named(entry, tables.load(entry, "input")["items"])
    return [] if is_running else tables.load(entry, "output")


def input_items(tables: Tables, entry: str, owner: str, max_bytes: int) -> list[Json]:
    """Returns all that a response was given, the earlier turns included, in the form in which OpenAI lists it."""
    own = _items_of(tables, entry, owner, of_input=True)
    _, earlier = history(tables, tables.load(entry, "input")["previous"], owner, max_bytes)
    # A client pages by id, so an item that was sent twice is listed once.
    items = {str(item["id"]): item for item in earlier + own}
    return [_in_full(item) for item in items.values()]


def _named(entry: str, items: list[Json]) -> list[Json]:
    """Gives an id to each item that has none."""
    return [
        item | {"id": item.get("id") or f"{'msg' if 'role' in item else 'item'}_{entry.removeprefix('resp_')}_in{at}"}
        for at, item in enumerate(items)
    ]


def _in_full(item: Json) -> Json:
    item = item | {"type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if item["type"] != "message":
        return item
    content = item.get("content") or []
    return item | {
        "content": [_part(each, item["role"]) for each in ([content] if isinstance(content, str) else content)]
    }


def _part(part: Any, role: str) -> Any:
    if not isinstance(part, str):
        return part
    return {"text": part} | (
        {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}
    )
