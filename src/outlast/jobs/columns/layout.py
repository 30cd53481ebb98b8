"""Which columns make up a row's prompt, as in the Alpaca and ShareGPT layouts of LLaMA-Factory and ms-swift."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.messages import Message
from outlast.jobs.columns import conversation, fields
from outlast.jobs.columns.cells import nested
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.row import Row, either, find_column, plain_name

IGNORE_HINT = "If that column is data, name it in --ignore-columns."
_PROMPTS = ("messages", "prompt", "conversations", "conversation", "instruction", "query")  # by precedence
_TEXTS = ("text_2", "text", "document", "passage", "content", "sentence", "input", "prompt", "query")  # likewise
CONVERSATIONS = ("messages", "conversations", "conversation")
_INPUTS = ("input", "context")  # follow an instruction
_SYSTEMS = ("system", "system_prompt")
_BEGINS_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:""")
_GOES_ON_AS_PROSE = re.compile(r"""["']\s*\}\s*\]\s*[^\s,}\]]""")


def prompt_columns(options: BatchOptions, *, is_corpus: bool = False) -> list[str]:
    usual = [name for name in (_TEXTS if is_corpus else _PROMPTS) if name not in options.ignored()]
    return [options.prompt_column] if options.prompt_column else usual


@dataclass(slots=True)
class Question:
    columns: list[str]  # the columns that it was built from
    messages: list[Message]
    is_text: bool  # whether the row gave a plain string, and not a list of messages


class Layout:
    def __init__(self, columns: Iterable[str], options: BatchOptions, *, is_json: bool) -> None:
        self.columns = set(map(plain_name, columns)) - options.ignored()
        self._prompts = prompt_columns(options)
        # JSON can hold a list as it is, so a string there is plain text.
        self._text_may_be_conversation = not (is_json or options.raw_prompts)

    def get(self, row: Row, name: str) -> Any:
        value = row.get(name) if plain_name(name) in self.columns else None
        return None if isinstance(value, str) and not value.strip() else value

    def question(self, row: Row) -> Question:
        name, given = self._first(row, self._prompts)
        used = [plain_name(name)] if name else []
        if "instruction" in self.columns & set(map(plain_name, [name] if name else self._prompts)):
            parts = {each: part for each in ("instruction", *_INPUTS) if (part := self.get(row, each)) is not None}
            if parts.keys() - {"instruction"}:
                used, given = list(parts), "\n".join(checks.text(*part) for part in parts.items())
        if not given:
            present = [each for each in self._prompts if plain_name(each) in self.columns]
            raise InvalidInputError(f"The row has nothing in {either(present)}.")
        name = used[0]
        if name in CONVERSATIONS or self._looks_like_conversation(given):
            given = nested(name, given)
        turns = given if isinstance(given, list) else [{"role": "user", "content": checks.text(name, given)}]
        if name not in CONVERSATIONS and (history := conversation.history_of(self.get(row, "history"))):
            used, turns = [*used, "history"], history + turns
        messages = conversation.messages_of(name, turns)
        column, system = self._first(row, _SYSTEMS)
        if system and messages[0]["role"] != "system":
            used.append(column)
            messages.insert(0, {"role": "system", "content": checks.text(column, system)})
        return Question(used, messages, isinstance(given, str))

    def unread(self, row: Row, question: Question) -> list[str]:
        """Returns the row's unused columns that would be part of the prompt in another layout."""
        names = (*_PROMPTS, *_INPUTS, *_SYSTEMS, "history")
        return [name for name in names if name not in question.columns and self.get(row, name) not in (None, [], "[]")]

    def tools(self, row: Row) -> list[Any] | None:
        return conversation.tools_of(self.get(row, "tools"))

    def images(self, row: Row, *, has_vision: bool) -> list[Any] | None:
        """Returns the row's images. None, for no image column or a text-only model, makes an <image> tag plain text."""
        for name in ("videos", "video", "audios", "audio"):
            if nested(name, self.get(row, name)):
                raise InvalidInputError(f"{name} is not supported: Outlast has no video or audio input. {IGNORE_HINT}")
        names = [name for name in ("images", "image") if name in self.columns and find_column(row.columns, name)]
        for name in names:
            if images := fields.images_of(name, self.get(row, name)):
                if not has_vision:
                    raise InvalidInputError(f"This model takes text only, and the row has {name!r}. {IGNORE_HINT}")
                return images
        return [] if names and has_vision else None

    def _first(self, row: Row, names: Iterable[str]) -> tuple[str, Any]:
        return next(((name, value) for name in names if (value := self.get(row, name))), ("", None))

    def _looks_like_conversation(self, given: Any) -> bool:
        """Whether a cell holds a conversation, even a truncated one, and not a question that starts by quoting one."""
        if not (self._text_may_be_conversation and isinstance(given, str) and _BEGINS_CONVERSATION.match(given)):
            return False
        try:
            return all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in nested("", given))
        except InvalidInputError:
            return not _GOES_ON_AS_PROSE.search(given)
