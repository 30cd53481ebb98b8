"""Puts the text that a model wrote before its calls back into the prompt, where the template leaves it out.

A message of its own would end the turn. So the first call's name gets a random prefix, which shows where the template
has written that call, and the text is inserted ahead of it.
"""

import re
import secrets
from collections.abc import Callable

from outlast.frontend.chat.messages import Message, text_of, text_part


def render(
    write: Callable[[list[Message]], str], messages: list[Message], call_opening: str, framed: Callable[[str], str]
) -> str | None:
    """Returns the prompt, or None if the template has opened one of those calls with other than `call_opening`."""
    key, texts, tagged = f"f{secrets.token_hex(8)}_", dict[str, str](), list(messages)
    for at, message in enumerate(messages):
        if "tool_calls" in message and (text := text_of(message)):
            texts[str(at)], (call, *others) = text, message["tool_calls"]
            call = call | {"function": call["function"] | {"name": f"{key}{at}_{call['function']['name']}"}}
            parts = [part for part in message["content"] if part["type"] != "text"] or [text_part("")]
            tagged[at] = message | {"content": parts, "tool_calls": [call, *others]}
    if not texts:
        return write(messages)

    def restored(match: re.Match[str]) -> str:
        return (framed(texts.pop(match[1])) if match[1] in texts else "") + call_opening

    prompt = re.sub(rf"{re.escape(call_opening)}{key}(\d+)_", restored, write(tagged))
    return None if texts else re.sub(rf"{key}\d+_", "", prompt)  # a result may repeat its call's name
