"""Answers rows that hold a prompt or a conversation."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from outlast.batch import fields
from outlast.batch.answer import Answer
from outlast.batch.dataset import ADDED_COLUMNS, Dataset
from outlast.batch.options import BatchOptions
from outlast.batch.row import Row, find_column, plain_name
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.common.sampling_params import RequestOutputKind
from outlast.engine.core import Engine
from outlast.inputs.chat import Chat
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import Terms
from outlast.inputs.thinking import THINK, Thinking
from outlast.outputs.types import RequestOutput
from outlast.replies.reply import Expectation, Reply

_ROWS_WITH_URLS = 64  # at once: each holds what it fetched until it is answered


class PromptForm:
    def __init__(self, engine: Engine, dataset: Dataset, options: BatchOptions) -> None:
        self._engine, self._dataset, self._options = engine, dataset, options
        self._names = {name: dataset.free_name(name) for name in ADDED_COLUMNS}
        self._columns = set(map(plain_name, dataset.columns))
        self._is_raw = options.raw_prompts or not (options.chat_template or engine.tokenizer.public.chat_template)
        if self._is_raw and options.system_prompt and "messages" not in self._columns:
            raise InvalidInputError("system_prompt needs a chat template, and no raw_prompts.", "system_prompt")
        self._sampling = options.sampling()
        self._shared_terms = self._terms({})
        self._fetching = asyncio.Semaphore(_ROWS_WITH_URLS)
        for name, free in self._names.items():
            if free != name and name != "reasoning":
                logger.info("The input has a column %r, so the job's own is %r.", name, free)
        if options.row_sampling and (own := sorted(self._columns & fields.SAMPLING_COLUMNS)):
            logger.info("Rows set their own %s. If these are data, use --no-row-sampling.", ", ".join(own))

    async def answer(self, row: Row, seed: int) -> Answer:
        own = fields.sampling_of(row) if self._options.row_sampling else {}
        prompt, terms = self._prompt(row), self._terms(own) if own else self._shared_terms
        tags = self._engine.tokenizer.thinking_tags if prompt.thinking else THINK  # a raw prompt gets one text
        expected = Expectation(prompt.thinking or Thinking.OFF, tags=tags)
        if marker_ids := expected.marker_ids(self._engine.tokenizer):
            terms = dataclasses.replace(terms, shown_token_ids=marker_ids)
        prompt.images = list(map(self._locate, prompt.images))  # those that the messages hold themselves
        async with contextlib.AsyncExitStack() as stack:
            if any(isinstance(picture, str) for picture in prompt.images):
                await stack.enter_async_context(self._fetching)
                prompt.images = await self._engine.settings.media.read_all(prompt.images)
            stream = self._engine.submit(prompt, terms, row.place, seed=seed)
            stack.callback(stream.close)
            return self._success(row, await stream.next(), expected)

    def failure(self, row: Row, seed: int, message: str) -> Answer:
        return Answer(row.line_with({self._names["error"]: message}), message)

    def _success(self, row: Row, result: RequestOutput, expected: Expectation) -> Answer:
        replies = [Reply.whole(expected, each.text) for each in result.outputs]
        prompt_tokens, tokens = len(result.prompt_token_ids), sum(len(each.token_ids) for each in result.outputs)
        of_each: dict[str, list[Any]] = {"response": [reply.joined("text") for reply in replies]}
        if expected.thinking is not Thinking.OFF:
            of_each["reasoning"] = [reply.joined("reasoning") for reply in replies]
        of_each["finish_reason"] = [each.finish_reason for each in result.outputs]
        added = {name: values if len(values) > 1 else values[0] for name, values in of_each.items()}
        added |= {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
        line = row.line_with({self._names[name]: value for name, value in added.items()})
        return Answer(line, None, prompt_tokens, result.num_cached_tokens or 0, tokens)

    def _terms(self, own: dict[str, Any]) -> Terms:
        given = self._sampling | own | {"output_kind": RequestOutputKind.FINAL_ONLY}
        return Terms(self._engine.default_params({"max_tokens": None}, **given))

    def _optional(self, row: Row, name: str) -> Any:
        return row.get(name) if name in self._columns else None

    def _prompt(self, row: Row) -> Prompt:
        wanted = self._dataset.prompt_columns
        name, given = next(((name, value) for name in wanted if (value := row.get(name))), ("", None))
        if given is None or (isinstance(given, str) and not given.strip()):
            raise InvalidInputError(f"The row has nothing in {' or '.join(map(repr, wanted))}.")
        for medium in ("videos", "audios"):
            if fields.nested(medium, self._optional(row, medium)):
                checks.unsupported(medium, "video or audio input")
        pictures = self._pictures(row)
        if plain_name(name) == "messages":
            given = fields.nested(name, given)
        elif not isinstance(given, list):
            if self._is_raw:
                return self._raw_prompt(checks.text(name, given), pictures or [])
            given = [{"role": "user", "content": checks.text(name, given)}]
        messages = fields.without_label(given)
        if pictures is not None:
            messages = fields.bind_pictures(messages, pictures)
        if self._options.system_prompt and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": self._options.system_prompt})
        tools = fields.nested("tools", self._optional(row, "tools")) or None
        chat = Chat(messages=messages, template=self._options.chat_template, tools=tools)
        prompt = self._engine.render(chat)
        prompt.thinking = Expectation.of(chat, prompt, self._engine.rule_book).thinking
        return prompt

    def _pictures(self, row: Row) -> list[Any] | None:
        """None if the row is not about pictures, so that a tag in it is text."""
        sees = self._engine.rule_book.vision is not None
        for name in ("images", "image") if sees else ("images",):
            if name in self._columns and find_column(row.columns, name):
                pictures = list(map(self._locate, fields.pictures_of(name, row.get(name))))
                return pictures if pictures or sees else None
        return None

    def _locate(self, picture: Any) -> bytes | Path | str:
        return picture if isinstance(picture, Path) else fields.locate(picture, self._dataset.path.parent)

    def _raw_prompt(self, text: str, pictures: list[Any]) -> Prompt:
        if pictures and (vision := self._engine.rule_book.vision):
            text = text.replace(fields.IMAGE_TAG, vision.placeholder_text)
            text = vision.placeholder_text * fields.count_spare(len(pictures), text.count(vision.placeholder)) + text
        return Prompt(text, images=pictures)
