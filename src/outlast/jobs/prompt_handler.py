"""Answers rows that hold a prompt or a conversation."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger, warn_once
from outlast.engine.core import Engine
from outlast.frontend.chat.template import Chat
from outlast.frontend.outputs.types import RequestOutput
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.request import Prompt
from outlast.frontend.sampling_params import RequestOutputKind, SamplingParams
from outlast.frontend.thinking import Thinking
from outlast.jobs.answer import MAX_ROWS_WITH_URLS, Answer
from outlast.jobs.columns import fields
from outlast.jobs.columns.layout import CONVERSATIONS, IGNORE_HINT
from outlast.jobs.dataset import ADDED_COLUMNS, Dataset
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.row import Row


class PromptHandler:
    def __init__(self, engine: Engine, dataset: Dataset, options: BatchOptions) -> None:
        self._engine, self._dataset, self._options = engine, dataset, options
        self._names = {name: dataset.free_name(name) for name in ADDED_COLUMNS}
        self._layout, self._ignored, self._share = dataset.layout, options.ignored(), engine.processor.new_share()
        self._is_raw = options.raw_prompts or not (options.chat_template or engine.tokenizer.public.chat_template)
        if self._is_raw and options.system_prompt and self._layout.columns.isdisjoint(CONVERSATIONS):
            raise InvalidInputError("system_prompt needs a chat template, and no raw_prompts.", "system_prompt")
        self._sampling = options.sampling()
        self._shared_params = self._params({})
        self._fetching = asyncio.Semaphore(MAX_ROWS_WITH_URLS)
        for name, free in self._names.items():
            if free != name and name != "reasoning":
                logger.info("The input has a column %r, so the job's own is %r.", name, free)
        if options.row_sampling and (own := sorted(self._layout.columns & fields.SAMPLING_COLUMNS)):
            logger.info("Rows set their own %s. If these are data, use --no-row-sampling.", ", ".join(own))

    async def answer(self, row: Row, seed: int) -> Answer:
        own = fields.sampling_of(row, self._ignored) if self._options.row_sampling else {}
        prompt, params = self._prompt(row), self._params(own) if own else self._shared_params
        prompt.request_id, prompt.seed, prompt.share = row.place, seed, self._share
        prompt.images = list(map(self._locate, prompt.images))  # including images inside the messages
        async with contextlib.AsyncExitStack() as stack:
            if any(isinstance(image, str) for image in prompt.images):
                await stack.enter_async_context(self._fetching)
                prompt.images = await self._engine.settings.media.read_all(prompt.images)
            stream = self._engine.submit_unprepared(prompt, params)
            stack.callback(stream.close)
            return self._success(row, await stream.next(), (isinstance(prompt, Chat) and prompt.reply) or ReplyFormat())

    def failure(self, row: Row, seed: int, message: str) -> Answer:
        return Answer(row.line_with({self._names["error"]: message}), message)

    def _success(self, row: Row, result: RequestOutput, expected: ReplyFormat) -> Answer:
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

    def _params(self, own: dict[str, Any]) -> SamplingParams:
        given = self._sampling | own | {"output_kind": RequestOutputKind.FINAL_ONLY}
        return self._engine.processor.default_params({"max_tokens": None}, **given)

    def _prompt(self, row: Row) -> Prompt:
        question = self._layout.question(row)
        if unread := self._layout.unread(row, question):
            warn_once(f"The model gets a row's {' and '.join(question.columns)}, and not its {' or '.join(unread)}.")
        images = self._layout.images(row, has_vision=self._engine.processor.images is not None)
        images = images and list(map(self._locate, images))
        messages = question.messages
        if self._is_raw and question.is_text:
            if len(messages) > 1:
                column = question.columns[-1]
                raise InvalidInputError(f"{column} needs a chat template, and no raw_prompts. {IGNORE_HINT}")
            return self._raw_prompt(messages[0]["content"], images or [])
        if images is not None:
            messages = fields.bind_images(messages, images)
        if self._options.system_prompt and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": self._options.system_prompt})
        tools, template = self._layout.tools(row), self._options.chat_template
        return self._engine.processor.render(Chat(messages=messages, template=template, tools=tools, parses_reply=True))

    def _locate(self, image: Any) -> bytes | Path | str:
        return image if isinstance(image, Path) else fields.locate(image, self._dataset.path.parent)

    def _raw_prompt(self, text: str, images: list[Any]) -> Prompt:
        if images and (vision := self._engine.processor.images):
            text = text.replace(fields.IMAGE_TAG, vision.placeholder_text)
            text = vision.placeholder_text * fields.count_spare(len(images), text.count(vision.placeholder)) + text
        return Prompt(text, images=images)
