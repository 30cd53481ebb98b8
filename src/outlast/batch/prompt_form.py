"""Answers rows that hold a prompt or a conversation."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from outlast.batch import fields
from outlast.batch.answer import Answer
from outlast.batch.dataset import ADDED_COLUMNS, Dataset
from outlast.batch.layout import CONVERSATIONS, IGNORE_HINT, Question
from outlast.batch.options import BatchOptions
from outlast.batch.row import Row
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger, warn_once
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
        self._layout, self._ignored, self._share = dataset.layout, options.ignored(), engine.new_share()
        self._is_raw = options.raw_prompts or not (options.chat_template or engine.tokenizer.public.chat_template)
        if self._is_raw and options.system_prompt and self._layout.columns.isdisjoint(CONVERSATIONS):
            raise InvalidInputError("system_prompt needs a chat template, and no raw_prompts.", "system_prompt")
        self._sampling = options.sampling()
        self._shared_terms = self._terms({})
        self._fetching = asyncio.Semaphore(_ROWS_WITH_URLS)
        for name, free in self._names.items():
            if free != name and name != "reasoning":
                logger.info("The input has a column %r, so the job's own is %r.", name, free)
        if options.row_sampling and (own := sorted(self._layout.columns & fields.SAMPLING_COLUMNS)):
            logger.info("Rows set their own %s. If these are data, use --no-row-sampling.", ", ".join(own))

    async def answer(self, row: Row, seed: int) -> Answer:
        own = fields.sampling_of(row, self._ignored) if self._options.row_sampling else {}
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
            stream = self._engine.submit(prompt, terms, row.place, seed=seed, share=self._share)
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

    def _prompt(self, row: Row) -> Prompt:
        question = self._question(row)
        images = self._layout.images(row, is_seen=self._engine.rule_book.vision is not None)
        pictures = images and list(map(self._locate, images))
        messages = question.messages
        if self._is_raw and question.is_text:
            if len(messages) > 1:
                raise InvalidInputError(
                    f"{question.columns[-1]} needs a chat template, and no raw_prompts. {IGNORE_HINT}"
                )
            return self._raw_prompt(messages[0]["content"], pictures or [])
        if pictures is not None:
            messages = fields.bind_pictures(messages, pictures)
        if self._options.system_prompt and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": self._options.system_prompt})
        chat = Chat(messages=messages, template=self._options.chat_template, tools=self._layout.tools(row))
        prompt = self._engine.render(chat)
        prompt.thinking = Expectation.of(chat, prompt, self._engine.rule_book).thinking
        return prompt

    def _question(self, row: Row) -> Question:
        question = self._layout.question(row)
        if unread := self._layout.unread(row, question):
            warn_once(f"The model gets a row's {' and '.join(question.columns)}, and not its {' or '.join(unread)}.")
        return question

    def _locate(self, picture: Any) -> bytes | Path | str:
        return picture if isinstance(picture, Path) else fields.locate(picture, self._dataset.path.parent)

    def _raw_prompt(self, text: str, pictures: list[Any]) -> Prompt:
        if pictures and (vision := self._engine.rule_book.vision):
            text = text.replace(fields.IMAGE_TAG, vision.placeholder_text)
            text = vision.placeholder_text * fields.count_spare(len(pictures), text.count(vision.placeholder)) + text
        return Prompt(text, images=pictures)
