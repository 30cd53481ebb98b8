"""A background response as a list of steps, each with its new tokens and the events that they caused. It does no I/O.

A step is stored before any of its events is sent. So the stored steps hold all that any client has seen.
"""

from collections.abc import Iterable

from msgspec import Struct

from outlast.frontend.outputs.types import CompletionOutput, RequestOutput
from outlast.protocols.checkpoint import CannotResumeError
from outlast.protocols.openai.responses import Json, ResponsesWriter, error_of

_ADDED, _DONE = "response.output_item.added", "response.output_item.done"


class Step(Struct, omit_defaults=True):
    """It is stored as JSON under these names."""

    events: list[Json]
    token_ids: list[int] = []
    text: str = ""
    cached_tokens: int = 0


class Recorder:
    """Turns a request's outputs into steps. Given an earlier server's steps, it goes on after the last of them."""

    def __init__(self, writer: ResponsesWriter, prompt_token_ids: list[int], earlier: list[Step]) -> None:
        self._writer, self._prompt_token_ids = writer, prompt_token_ids
        self.count = len(earlier)
        for step in earlier[1:]:
            self._replay(step)
        writer.sequence_number = sum(len(step.events) for step in earlier)
        # The engine's outputs start from the beginning of the answer.
        self._known_ids, self._known_text = token_ids_of(earlier), "".join(step.text for step in earlier)

    def first(self) -> Step:
        self.count += 1
        return Step(self._writer.queued())

    def next(self, result: RequestOutput) -> Step | None:
        """Returns None if the output holds nothing new. A finished result's step ends with the whole response."""
        [output] = result.outputs
        ids, text = self._known_ids[: len(output.token_ids)], self._known_text[: len(output.text)]
        self._known_ids, self._known_text = self._known_ids[len(ids) :], self._known_text[len(text) :]
        is_shorter = result.finished and (self._known_ids or self._known_text)
        if is_shorter or output.token_ids[: len(ids)] != ids or not output.text.startswith(text):
            raise CannotResumeError("its tokens no longer give the text that was sent")
        step = Step([], output.token_ids[len(ids) :], output.text[len(text) :], result.num_cached_tokens or 0)
        if not (step.token_ids or step.text or result.finished):
            return None
        step.events = self._events_of(step, output.finish_reason, {})
        step.events += self._writer.ending(None) if result.finished else ()
        self.count += 1
        return step

    def _replay(self, step: Step) -> None:
        """Brings the parser and the writer to where they were, with the same cuts in the text."""
        call_ids = {each["output_index"]: each["item"].get("call_id") for each in step.events if each["type"] == _ADDED}
        if _gist(self._events_of(step, None, call_ids)) != _gist(step.events):
            raise CannotResumeError("its text is now parsed into other reasoning, content or calls")

    def _events_of(self, step: Step, finish_reason: str | None, call_ids: dict[int, str | None]) -> list[Json]:
        output = CompletionOutput(0, step.text, step.token_ids, None, None, finish_reason)
        result = RequestOutput("", None, self._prompt_token_ids, None, [output], bool(finish_reason))
        result.num_cached_tokens = step.cached_tokens
        [piece] = self._writer.generation.pieces(0, result)
        for _, block, _ in piece.events:
            block.call_id = call_ids.get(block.index) or block.call_id
        return list(self._writer.progress(piece))


def _gist(events: list[Json]) -> list[tuple[object, ...]]:
    """What the events say of the output, without the fields and events that a later release may add."""
    return [
        (each["type"], each["output_index"], each.get("delta"), *map(each.get("item", {}).get, ("type", "name")))
        for each in events
        if "delta" in each or "item" in each
    ]


def token_ids_of(steps: Iterable[Step]) -> list[int]:
    return [token_id for step in steps for token_id in step.token_ids]


def events_of(steps: Iterable[Step]) -> list[Json]:
    return [event for step in steps for event in step.events]


def response_so_far(events: list[Json]) -> Json:
    """The response as a client that has read these events knows it. This needs no model."""
    response, items, deltas = Json(), dict[int, Json](), dict[int, list[str]]()
    for event in events:
        response, index = event.get("response", response), event.get("output_index", 0)
        if event["type"] == _ADDED:
            items[index], deltas[index] = event["item"], []
        elif event["type"] == _DONE:
            items[index] = event["item"]
            del deltas[index]
        elif event["type"] == "response.content_part.added":
            items[index] = items[index] | {"content": [event["part"]]}
        elif "delta" in event:
            deltas[index].append(event["delta"])
    for index, pieces in deltas.items():
        item, text = items[index], "".join(pieces)
        if "content" in item:
            items[index] = item | {"content": [part | {"text": text} for part in item["content"]]}
        elif item["type"] == "function_call":
            items[index] = item | {"arguments": text}
    return response | {"output": list(items.values())}


def cut_short(events: list[Json], error: Exception | None) -> Json:
    """The last event of a response that has failed, or with no error of one that is cancelled."""
    response = response_so_far(events)
    output = [
        item | {"status": "incomplete"} if item["status"] == "in_progress" else item for item in response["output"]
    ]
    ending = {"status": "failed", "error": error_of(error)} if error else {"status": "cancelled"}
    kind = "response.failed" if error else "response.incomplete"  # the protocol has no event for a cancellation
    return {"type": kind, "sequence_number": len(events), "response": response | ending | {"output": output}}
