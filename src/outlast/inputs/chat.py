"""Turns a conversation into a prompt, the same way for every entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.prompts import Prompt
from outlast.inputs.tokenizer import Tokenizer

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
        messages = [plain_message(message) for message in checks.listed("messages", self.messages)]
        if not messages:
            raise InvalidInputError("messages is empty.", "messages")
        variables = dict(self.template_kwargs or {})
        if reserved := _RESERVED.intersection(variables):
            raise InvalidInputError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        options = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools,
            "documents": self.documents,
        }
        text = tokenizer.render_chat(messages, self.template, **(options | variables))
        return Prompt(text, add_special_tokens=False)  # the template writes its own


def plain_message(message: object) -> dict[str, Any]:
    """With its content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", "a list of objects that each have a role", message)
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        content = "\n".join(map(_text_of, checks.listed("content", content)))
    return {**message, "content": content or ""}


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping) or part.get("type") not in ("text", "input_text", "output_text"):
        checks.refuse("content", "text parts only for this model", part)
    return checks.text("content", part.get("text"))
