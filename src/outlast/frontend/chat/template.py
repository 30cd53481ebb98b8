"""Turns a conversation into a prompt, the same way for every entry point."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat import control_tokens, history
from outlast.frontend.images.image_processor import ImageProcessor
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.request import Prompt
from outlast.frontend.thinking import Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer

MAX_MESSAGES = 10_000  # also for the parts of one message, and for tools and documents
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = {"image_url": "image_url", "input_image": "image_url", "image": "image", "image_pil": "image_pil"}

# Arguments of transformers' apply_chat_template, which a template's variables must not reach.
_RESERVED = frozenset({"self", "conversation", "messages", "template", "chat_template", "tokenize", "tokenizer_kwargs"})
_RESERVED |= {"padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}


@dataclass(kw_only=True, slots=True)
class Chat(Prompt):
    messages: Sequence[Mapping[str, Any]]
    add_special_tokens: bool = False  # the template writes its own
    template: str | None = None
    content_format: str = "auto"  # or "string", or "openai" for lists of parts
    template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    parses_reply: bool = False  # into reasoning, content and tool calls; otherwise the caller gets one text
    tool_use: ToolUse | None = None
    tool_parser: str | None = None
    # `render` sets these fields, and also `text`, `images` and `cuts`.
    thinking: Thinking = Thinking.OFF  # how the reply begins
    reply: ReplyFormat | None = None

    def render(
        self, tokenizer: Tokenizer, vision: ImageProcessor | None = None, *, expects_reasoning: bool = False
    ) -> Self:
        """Applies the template. Among the images, a string is a URL that has yet to be fetched."""
        given = checks.listed("messages", self.messages, MAX_MESSAGES)
        if not given:
            raise InvalidInputError("messages is empty.", "messages")
        messages = [{**message, "content": parts} for message, parts in zip(given, map(_parts_of, given), strict=True)]
        images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
        if images and not vision:
            raise InvalidInputError("This model takes text only, and the messages have an image.", "messages")
        variables = checks.mapping("chat_template_kwargs", self.template_kwargs)
        if reserved := _RESERVED.intersection(variables):
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        options: dict[str, Any] = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools and checks.listed("tools", self.tools, MAX_MESSAGES),
            "documents": self.documents and checks.listed("documents", self.documents, MAX_MESSAGES),
        } | variables
        template = tokenizer.chat_template(self.template, with_tools=bool(self.tools))
        options["tools"] = history.tools_for(template, options["tools"])
        if vision:
            vision.check_count(len(images))
        for message in messages:
            message["content"] = [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]
        text, cuts = control_tokens.of(tokenizer, template, vision.placeholder if vision else None).render(
            functools.partial(self._write, tokenizer, vision, template),
            history.for_template(messages, template),
            options,
        )
        if vision and text.count(vision.placeholder) < len(images):
            raise InvalidInputError("The chat template leaves out an image. Put it in a user's message.", "messages")
        self.image_options, tags = checks.mapping("mm_processor_kwargs", self.image_options), tokenizer.thinking_tags
        if expects_reasoning or "think>" in template or tokenizer.marker_id(tags.open):
            begun = role_and_text(given[-1])[1] if self.continue_final_message else None
            self.thinking = Thinking.after(text, tags) if begun is None else Thinking.within(begun, tags)
        if self.parses_reply:
            self.reply = ReplyFormat.of(self.thinking, tags, self.tool_use, template, self.tool_parser)
        self.text, self.images, self.cuts = text, images, cuts
        return self

    def _write(
        self,
        tokenizer: Tokenizer,
        vision: ImageProcessor | None,
        template: str,
        messages: list[history.Message],
        options: dict[str, Any],
    ) -> str:
        form = self.content_format
        if not history.knows_tools(template):
            messages = history.with_tools_as_text(messages, options["tools"])
        if form == "string" or (form == "auto" and not (vision and "image" in template)):
            placeholder = vision.placeholder_text if vision else ""
            messages = [each | {"content": _joined(each["content"], placeholder)} for each in messages]
        elif form == "auto" and "is string" in template:
            # The template takes strings and lists, but some mishandle a list in a system or empty message.
            messages = [each | {"content": _joined(each["content"])} if _is_plain(each) else each for each in messages]
        return tokenizer.render_chat(messages, template, **options)


def _is_plain(message: dict[str, Any]) -> bool:
    parts = message["content"]
    return all(part["type"] == "text" for part in parts) and (len(parts) == 1 or message["role"] != "user")


def role_and_text(message: Any) -> tuple[str, str]:
    parts = _parts_of(message)
    return message["role"], _joined([part for part in parts if part["type"] == "text"])


def _joined(parts: list[dict[str, Any]], placeholder: str = "") -> str:
    return "\n".join(part.get("text", placeholder) for part in parts)


def _parts_of(message: object) -> list[dict[str, Any]]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", "a list of objects that each have a role", message)
    content = message.get("content")
    parts = [] if content is None else [content] if isinstance(content, str) else content
    return list(map(_part, checks.listed("content", parts, MAX_MESSAGES) or [""]))


def _part(given: object) -> dict[str, Any]:
    part = {"text": given} if isinstance(given, str) else given
    if not isinstance(part, Mapping):
        checks.refuse("content", "a string, or a list of text and image parts", part)
    kind = str(part.get("type") or next((name for name in _IMAGE_PARTS if name in part), "text"))
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": checks.text("content", part.get(_TEXT_PARTS[kind]))}
    if kind not in _IMAGE_PARTS:
        checks.refuse("content", "text and image parts only, with no video or audio", kind)
    image = part.get(_IMAGE_PARTS[kind], part.get("url"))
    image = image.get("url") if isinstance(image, Mapping) else image
    if not (isinstance(image, str) or (image is not None and _IMAGE_PARTS[kind] != "image_url")):
        checks.refuse(kind, "an object with a url", part)
    return {"type": "image", "image": image}


def read_chat_template(given: str | os.PathLike[str] | None) -> str | None:
    """Returns a chat template that was given either inline or as a path."""
    if given is None or (isinstance(given, str) and "{" in given):
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"chat_template is neither a template nor a readable file: {error}") from None
