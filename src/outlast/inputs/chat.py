"""Turns a conversation into a prompt, the same way for every entry point."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.prompts import Prompt
from outlast.inputs.tokenizer import Tokenizer

MAX_MESSAGES = 10_000  # also for the parts of one message, and for tools and documents

# Arguments of transformers' apply_chat_template, which a template's variables must not reach.
_RESERVED = frozenset({"self", "conversation", "messages", "template", "chat_template", "tokenize", "tokenizer_kwargs"})
_RESERVED |= {"padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    template: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None

    def render(self, tokenizer: Tokenizer) -> Prompt:
        messages = [plain_message(message) for message in checks.listed("messages", self.messages, MAX_MESSAGES)]
        if not messages:
            raise InvalidInputError("messages is empty.", "messages")
        variables = checks.mapping("chat_template_kwargs", self.template_kwargs)
        if reserved := _RESERVED.intersection(variables):
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        options = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools and checks.listed("tools", self.tools, MAX_MESSAGES),
            "documents": self.documents and checks.listed("documents", self.documents, MAX_MESSAGES),
        }
        text = tokenizer.render_chat(messages, self.template, **(options | variables))
        return Prompt(text, add_special_tokens=False)  # the template writes its own


def plain_message(message: object) -> dict[str, Any]:
    """With its content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", "a list of objects that each have a role", message)
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        content = "\n".join(map(_text_of, checks.listed("content", content, MAX_MESSAGES)))
    return {**message, "content": content or ""}


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or kind not in ("text", "input_text", "output_text", "refusal"):
        checks.refuse("content", "text parts only for this model", part)
    return checks.text("content", part.get("refusal" if kind == "refusal" else "text"))


def read_chat_template(given: str | os.PathLike[str] | None) -> str | None:
    """From a file, or as it is."""
    if given is None or (isinstance(given, str) and "{" in given):
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"chat_template is neither a template nor a readable file: {error}") from None
