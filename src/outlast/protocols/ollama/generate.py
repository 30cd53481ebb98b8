"""POST /api/generate."""

from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.template import Chat
from outlast.frontend.request import Prompt
from outlast.frontend.tokenization.truncation import Truncation
from outlast.protocols import intake
from outlast.protocols.generation import Generation, Piece, ResponseBody
from outlast.protocols.ollama.bodies import GenerateBody, Message
from outlast.protocols.ollama.replies import AnswerWriter, Stopwatch
from outlast.protocols.ollama.translation import as_chat, logprobs_of, prompt_room
from outlast.protocols.service import Caller, Service

NO_CONTENT = {"response": ""}


class _GenerateWriter(AnswerWriter):
    def __init__(self, service: Service, generation: Generation, body: GenerateBody, stopwatch: Stopwatch) -> None:
        super().__init__(service, generation, body, stopwatch)
        self._has_context = not (body.raw or body.suffix or body.images)  # token ids cannot carry an image
        self._answer_ids: list[int] = []

    def content(self, text: str, others: dict[str, Any]) -> dict[str, Any]:
        return {"response": text} | others

    def _read(self, piece: Piece) -> tuple[str, dict[str, Any]]:
        self._answer_ids += piece.output.token_ids
        return super()._read(piece)

    def _ending(self, piece: Piece) -> dict[str, Any]:
        context = {"context": [*piece.result.prompt_token_ids, *self._answer_ids]} if self._has_context else {}
        return super()._ending(piece) | context


async def create(service: Service, caller: Caller, body: GenerateBody, stopwatch: Stopwatch) -> ResponseBody:
    if body.template:
        checks.unsupported("template", "Go templates. Send the whole prompt with raw")
    mode = "suffix" if body.suffix else "raw" if body.raw else None
    for name in ("system", "context", "images") if mode == "raw" else ("context", "images") if mode else ():
        if getattr(body, name):
            raise InvalidInputError(f"{name} cannot be used with {mode}, which applies no chat template.", name)
    messages = [Message(role="system", content=body.system)] if body.system else []
    chat = as_chat(service, body, [*messages, Message(role="user", content=body.prompt, images=body.images)])
    own: dict[str, Any] = {"logprobs": logprobs_of(service, body)}
    if body.suffix:
        own["stop_token_ids"] = service.engine.processor.infill.end_ids

    def make_prompts() -> list[Prompt]:
        if body.suffix:
            return service.engine.processor.infill.prompts([body.prompt], body.suffix, add_special_tokens=True)
        if body.raw:
            return [Prompt(body.prompt)]
        turn = intake.chat_of(service, chat)
        turn.parses_reply = True
        if body.context:
            turn.token_ids = _after_context(service, body, turn)
        return [turn]

    generation = await intake.start(service, caller, chat, "generate-", make_prompts, **own)
    return await _GenerateWriter(service, generation, body, stopwatch).respond()


def _after_context(service: Service, body: GenerateBody, turn: Chat) -> list[int]:
    """Puts the tokens of earlier turns before this one's, without the oldest if they have outgrown the context."""
    engine, start = service.engine, service.engine.tokenizer.prefix_ids
    context = checks.token_ids("context", body.context, engine.model_config.vocab_size)
    text = str(engine.processor.render(turn).text)
    ids = list(Truncation(engine.model_config.max_model_len).encode(engine.tokenizer, text, False, turn.cuts))
    start = start if ids[: len(start)] == start else []
    ids, context = ids[len(start) :], context[len(start) :] if context[: len(start)] == start else context
    if body.truncate is not False and (excess := len(start) + len(context) + len(ids) - prompt_room(service)) > 0:
        context = context[excess:]
    return start + context + ids
