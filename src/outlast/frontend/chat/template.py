"""Turns a conversation into a prompt, the same way for every entry point."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat import control_tokens
from outlast.frontend.chat.messages import MAX_MESSAGES, read_messages, text_of
from outlast.frontend.chat.renderer import Renderer
from outlast.frontend.images.image_processor import ImageProcessor
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.request import Prompt
from outlast.frontend.thinking import Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer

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
        messages = read_messages(self.messages)
        images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
        if images and not vision:
            raise InvalidInputError("This model takes text only, and the messages have an image.", "messages")
        variables = checks.mapping("chat_template_kwargs", self.template_kwargs)
        if reserved := _RESERVED.intersection(variables):
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        options: dict[str, Any] = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools,
            "documents": self.documents and checks.listed("documents", self.documents, MAX_MESSAGES),
        } | variables
        options["tools"] = options["tools"] and checks.listed("tools", options["tools"], MAX_MESSAGES)
        template = tokenizer.chat_template(self.template, with_tools=bool(self.tools))
        renderer = Renderer(tokenizer, template, self.content_format, vision, with_tools=bool(options["tools"]))
        if vision:
            vision.check_count(len(images))
        for message in messages:
            message["content"] = [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]
        typed = control_tokens.of(tokenizer, template, vision.placeholder if vision else None)
        text, cuts = typed.render(renderer.render, messages, options)
        if vision and text.count(vision.placeholder) < len(images):
            raise InvalidInputError("The chat template leaves out an image.", "messages")
        self.image_options, tags = checks.mapping("mm_processor_kwargs", self.image_options), tokenizer.thinking_tags
        if expects_reasoning or "think>" in template or tokenizer.marker_id(tags.open):
            begun = text_of(messages[-1]) if self.continue_final_message else None
            self.thinking = Thinking.after(text, tags) if begun is None else Thinking.within(begun, tags)
        if self.parses_reply:
            self.reply = ReplyFormat.of(
                self.thinking, tags, self.tool_use, template, renderer.abilities, self.tool_parser
            )
        self.text, self.images, self.cuts = text, images, cuts
        return self


def read_chat_template(given: str | os.PathLike[str] | None) -> str | None:
    """Returns a chat template that was given either inline or as a path."""
    if given is None or (isinstance(given, str) and "{" in given):
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"chat_template is neither a template nor a readable file: {error}") from None
