"""Keeps control tokens that a user typed in a chat apart from those that the chat template writes.

Wherever typed text could begin a control token, a random sentinel is inserted after the first character. Sentinels
survive the template's filters and joins, and a control token with a sentinel inside is tokenized as plain text.
"""

import bisect
import contextlib
import itertools
import re
import secrets
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import cachetools

from outlast.common.errors import InvalidInputError
from outlast.frontend.thinking import GEMMA
from outlast.frontend.tokenization.tokenizer import Tokenizer

Render: TypeAlias = Callable[[list[dict[str, Any]], dict[str, Any]], str]  # from messages and a template's variables

_TAG = re.compile(r"<[^<>\s]{1,64}>|\[[\w/]{1,64}\]")
_MAX_SENTINELS = 1_000_000
_KEPT_TEMPLATES = 8
_TRUSTED_ROLES = ("system", "developer", "assistant")
_PROSE_FIELDS = ("content", "reasoning", "reasoning_content", "thinking")


def _any_of(words: Iterable[str]) -> str:
    """Returns a regex for the longest matching word. It is a trie, since thousands of tokens may share a prefix."""
    words = sorted(set(words))
    groups = itertools.groupby(filter(None, words), lambda word: word[0])
    branches = [re.escape(first) + _any_of(word[1:] for word in group) for first, group in groups]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _beginnings(tokens: Collection[str], harmless: Collection[str]) -> re.Pattern[str]:
    """Matches where a token could begin. Any opening bracket counts, as a template may join or cut text after it."""
    brackets = {token[0] for token in tokens} & set("<[")
    others = _any_of(token for token in tokens if token[0] not in brackets)
    firsts = _any_of(token[0] for token in tokens)
    # The pattern starts with a plain character and then looks behind, so that `re` skips other text quickly.
    return re.compile(f"{firsts}(?<=(?!{_any_of(harmless)})(?={_any_of(brackets)}|{others}).)", re.DOTALL)


class ControlTokens:
    """Escapes typed control tokens for one template. System and assistant text has only `turn_tokens` escaped."""

    def __init__(self, tokens: Collection[str], turn_tokens: Collection[str], template: str) -> None:
        self._pattern = re.compile(_any_of(tokens))
        self._names = {token.strip("<>[]/") for token in tokens}
        tags = {tag for tag in _TAG.findall(template) if not self._pattern.search(tag)}  # which templates search for
        self._in_data = _beginnings(tokens, tags)
        self._in_prose = _beginnings(turn_tokens, tags | (set(tokens) - set(turn_tokens)))
        self._fields = set(re.findall(r"""[.'"](\w+)""", template))

    def render(self, render: Render, messages: list[dict[str, Any]], options: dict[str, Any]) -> tuple[str, list[int]]:
        """Returns the rendered text, and an offset inside each control token that was typed."""
        sentinel, inserted = f"9{secrets.randbelow(10**18):018}", 0  # digits survive tojson, repr and a change of case

        def marked(value: Any, pattern: re.Pattern[str]) -> Any:
            nonlocal inserted
            if isinstance(value, Mapping):
                return {marked_key(key, pattern): marked(item, pattern) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [marked(item, pattern) for item in value]
            if not isinstance(value, str):
                return value
            text, count = pattern.subn(lambda match: match[0] + sentinel, value, _MAX_SENTINELS + 1)
            if (inserted := inserted + count) > _MAX_SENTINELS:
                raise InvalidInputError(f"The messages have more than {_MAX_SENTINELS:,} opening brackets.", "messages")
            return text

        def marked_key(key: Any, pattern: re.Pattern[str]) -> Any:
            """Marks a dict key, since some templates write the keys of a schema or a call as tags."""
            nonlocal inserted
            is_name = isinstance(key, str) and key.partition(">")[0].strip("/") in self._names
            if not is_name or key in self._fields:
                return marked(key, pattern)
            inserted += 1
            return sentinel + marked(key, pattern)

        def marked_message(message: dict[str, Any]) -> dict[str, Any]:
            prose = _PROSE_FIELDS if message["role"] in _TRUSTED_ROLES else ()
            return {
                key: marked(item, self._in_prose if key in prose else self._in_data) for key, item in message.items()
            }

        try:
            marked_messages = list(map(marked_message, messages))
            marked_options = options | {
                name: marked(value, self._in_data if name in ("tools", "documents") else self._in_prose)
                for name, value in options.items()
                if not str(name).endswith("_token")  # such as bos_token
            }
        except RecursionError:
            raise InvalidInputError("The messages or the tools are nested too deeply.", "messages") from None
        if not inserted:
            return render(messages, options), []
        pieces = render(marked_messages, marked_options).split(sentinel)
        text, splits = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        found = ((splits[bisect.bisect(splits, match.start())], match.end()) for match in self._pattern.finditer(text))
        if cuts := [offset for offset, end in found if offset < end]:
            return text, cuts
        # No control token was typed, but the sentinels may have affected a template that measures or sorts strings.
        exact = render(messages, options)
        return (exact if self._pattern.findall(exact) == self._pattern.findall(text) else text), []


def _key(tokenizer: Tokenizer, *rest: object) -> tuple[object, ...]:
    return weakref.ref(tokenizer), *rest


@cachetools.cached(cachetools.LRUCache(_KEPT_TEMPLATES), _key, threading.Lock())
def of(tokenizer: Tokenizer, template: str, placeholder: str | None) -> ControlTokens:
    """Returns a template's `ControlTokens`. A typed `placeholder` is always escaped, or it would bind an image."""
    tokens = {token for token in tokenizer.markers_for(template) if len(token.strip()) > 1}
    always = {placeholder} if placeholder else set()
    return ControlTokens(tokens | always, _turn_tokens(tokenizer, template, tokens) | always, template)


def _turn_tokens(tokenizer: Tokenizer, template: str, tokens: set[str]) -> set[str]:
    """Returns the tokens that delimit turns and documents. A model's reply can only hold them spelled out as text."""
    messages = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    sample = "".join(tokens)  # if the template takes neither chat
    for chat in (messages[1:], messages):
        with contextlib.suppress(InvalidInputError):
            sample = tokenizer.render_chat(chat, template, add_generation_prompt=True)
    ends = (tokenizer.public.bos_token, tokenizer.public.eos_token, tokenizer.public.pad_token)
    reasoning = {GEMMA.open, GEMMA.close, *(token for token in tokens if "think" in token.lower())}
    return {token for token in tokens - reasoning if token in sample or token in ends}
