"""The operations on stored responses. Each is one transaction."""

from typing import NamedTuple

import msgspec

from outlast.common.errors import InvalidInputError
from outlast.protocols.checkpoint import Checkpoint
from outlast.protocols.openai.responses import Json
from outlast.stored.errors import DamagedError
from outlast.stored.responses.steps import Step, cut_short, events_of, response_so_far, token_ids_of
from outlast.stored.tables import Tables


class Turn(NamedTuple):
    """A new response's place in its conversation."""

    id: str
    owner: str
    items: list[Json]  # its own input, without the earlier turns
    earlier: list[str]  # the ids of the responses that it continues, the latest first


def add_finished(tables: Tables, turn: Turn, response: bytes) -> None:
    _add(tables, turn)
    tables.put(turn.id, "response", response)
    tables.save(turn.id, "output", msgspec.json.decode(response)["output"])
    tables.keep_within_limit(turn.owner)
    tables.close(turn.id)


def add_running(tables: Tables, turn: Turn, body: Json, checkpoint: Checkpoint, first: Step) -> None:
    """`body` holds the whole conversation, so the response goes on even if an earlier one is deleted."""
    _add(tables, turn)
    prompt = {"text": checkpoint.text, "cuts": checkpoint.cuts, "token_ids": checkpoint.prompt_token_ids}
    tables.save(turn.id, "request", {"body": body, "seed": checkpoint.seed, "prompt": prompt})
    for number, image in enumerate(checkpoint.images):
        tables.put(turn.id, "image", image, number)
    add_step(tables, turn.id, turn.owner, 0, first)
    tables.keep_within_limit(turn.owner)


def _add(tables: Tables, turn: Turn) -> None:
    tables.add("response", turn.id, turn.owner, is_open=True)
    tables.save(turn.id, "input", {"previous": next(iter(turn.earlier), None), "items": turn.items})
    for each in turn.earlier:  # a conversation expires as a whole
        tables.close(each)


def add_step(tables: Tables, entry: str, owner: str, number: int, step: Step) -> None:
    tables.check_open("response", entry, owner)
    tables.put(entry, "step", msgspec.json.encode(step), number)


def finish(tables: Tables, entry: str, owner: str, last: Step) -> None:
    tables.check_open("response", entry, owner)
    _close(tables, entry, events_of([*_steps(tables, entry), last]))


def stop(tables: Tables, entry: str, owner: str, error: Exception | None) -> Json:
    """Fails a running response, or with no error cancels it. One that has ended stays as it is."""
    if tables.is_open("response", entry, owner):
        events = events_of(_steps(tables, entry))
        _close(tables, entry, [*events, cut_short(events, error)])
    response: Json = tables.load(entry, "response")
    if not response["background"]:
        raise InvalidInputError("Only a background response can be cancelled. Close the connection of any other.")
    return response


def _close(tables: Tables, entry: str, events: list[Json]) -> None:
    tables.drop(entry, "request", "image", "step")
    tables.save(entry, "events", events)
    tables.save(entry, "response", events[-1]["response"])
    tables.save(entry, "output", events[-1]["response"]["output"])  # for later turns, which need nothing else of it
    tables.close(entry)


def expire(tables: Tables, entry: str, owner: str) -> None:
    tables.is_open("response", entry, owner)
    tables.expire(entry)


def response(tables: Tables, entry: str, owner: str) -> Json:
    if tables.is_open("response", entry, owner):
        return response_so_far(events_of(_steps(tables, entry)))
    return dict(tables.load(entry, "response"))


def check_streamable(tables: Tables, entry: str, owner: str) -> None:
    if not (tables.is_open("response", entry, owner) or tables.numbers(entry, "events")):
        raise InvalidInputError("Only a response that was created with background: true can be streamed.", "stream")


def events(tables: Tables, entry: str, owner: str, step: int, after: int) -> tuple[list[Json], int | None]:
    """Returns the events beyond the sequence number `after`, and the step to ask for next, or None at the end."""
    if tables.is_open("response", entry, owner):
        steps = _steps(tables, entry, step)
        return [each for each in events_of(steps) if each["sequence_number"] > after], step + len(steps)
    return tables.load(entry, "events")[after + 1 :], None


def unfinished(tables: Tables, entry: str, owner: str) -> tuple[Json, Checkpoint, list[Step]]:
    """Returns a running response's body, and all else that it takes to go on with it."""
    tables.check_open("response", entry, owner)
    request, steps = tables.load(entry, "request"), _steps(tables, entry)
    prompt, images = request["prompt"], [image for _, image in tables.parts(entry, "image")]
    checkpoint = Checkpoint(
        prompt["text"], prompt["cuts"], images, request["seed"], prompt["token_ids"], token_ids_of(steps)
    )
    return request["body"], checkpoint, steps


def _steps(tables: Tables, entry: str, first: int = 0) -> list[Step]:
    parts = list(tables.parts(entry, "step", first))
    if [number for number, _ in parts] != list(range(first, first + len(parts))) or not (parts or first):
        raise DamagedError(entry)
    return [msgspec.json.decode(data, type=Step) for _, data in parts]
