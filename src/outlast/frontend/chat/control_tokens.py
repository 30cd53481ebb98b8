"""Keeps the control tokens that somebody typed in a chat apart from those that its template writes.

Wherever a typed string could begin a control token, a random seam follows the first character. The template carries
the seams along, through any filter or joining of parts, and a control token that has one inside is text.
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
_MAX_SEAMS = 1_000_000
_KEPT_TEMPLATES = 8
_TRUSTED_ROLES = ("system", "developer", "assistant")
_PROSE_FIELDS = ("content", "reasoning", "reasoning_content", "thinking")


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a tree, since a tokenizer may have thousands that begin alike."""
    words = sorted(set(words))
    groups = itertools.groupby(filter(None, words), lambda word: word[0])
    branches = [re.escape(first) + _any_of(word[1:] for word in group) for first, group in groups]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _beginnings(tokens: Collection[str], harmless: Collection[str]) -> re.Pattern[str]:
    """Every opening bracket counts, because the next part, or a template that deletes text, may finish the token."""
    brackets = {token[0] for token in tokens} & set("<[")
    others = _any_of(token for token in tokens if token[0] not in brackets)
    firsts = _any_of(token[0] for token in tokens)
    # The first character leads, and is then looked at again, so that `re` skips quickly over all other text.
    return re.compile(f"{firsts}(?<=(?!{_any_of(harmless)})(?={_any_of(brackets)}|{others}).)", re.DOTALL)


class ControlTokens:
    """For one template. System and assistant messages keep all but `turn_tokens`, as a model writes the others."""

    def __init__(self, tokens: Collection[str], turn_tokens: Collection[str], template: str) -> None:
        self._pattern = re.compile(_any_of(tokens))
        self._names = {token.strip("<>[]/") for token in tokens}
        tags = {tag for tag in _TAG.findall(template) if not self._pattern.search(tag)}  # which it may look for
        self._in_data = _beginnings(tokens, tags)
        self._in_prose = _beginnings(turn_tokens, tags | (set(tokens) - set(turn_tokens)))
        self._fields = set(re.findall(r"""[.'"](\w+)""", template))

    def render(self, render: Render, messages: list[dict[str, Any]], options: dict[str, Any]) -> tuple[str, list[int]]:
        """The text, and a place inside each of its control tokens that was typed."""
        seam, seams = f"9{secrets.randbelow(10**18):018}", 0  # digits survive tojson, repr and a change of case

        def marked(value: Any, pattern: re.Pattern[str]) -> Any:
            nonlocal seams
            if isinstance(value, Mapping):
                return {marked_key(key, pattern): marked(item, pattern) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [marked(item, pattern) for item in value]
            if not isinstance(value, str):
                return value
            text, count = pattern.subn(lambda match: match[0] + seam, value, _MAX_SEAMS + 1)
            if (seams := seams + count) > _MAX_SEAMS:
                raise InvalidInputError(f"The messages have more than {_MAX_SEAMS:,} opening brackets.", "messages")
            return text

        def marked_key(key: Any, pattern: re.Pattern[str]) -> Any:
            """Some templates write a schema's keys, or a call's, as tags."""
            nonlocal seams
            is_name = isinstance(key, str) and key.partition(">")[0].strip("/") in self._names
            if not is_name or key in self._fields:
                return marked(key, pattern)
            seams += 1
            return seam + marked(key, pattern)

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
        if not seams:
            return render(messages, options), []
        pieces = render(marked_messages, marked_options).split(seam)
        text, places = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        found = ((places[bisect.bisect(places, match.start())], match.end()) for match in self._pattern.finditer(text))
        if cuts := [place for place, end in found if place < end]:
            return text, cuts
        # None was typed, but a template that measures or sorts its strings may have noticed the seams.
        exact = render(messages, options)
        return (exact if self._pattern.findall(exact) == self._pattern.findall(text) else text), []


def _key(tokenizer: Tokenizer, *rest: object) -> tuple[object, ...]:
    return weakref.ref(tokenizer), *rest


@cachetools.cached(cachetools.LRUCache(_KEPT_TEMPLATES), _key, threading.Lock())
def of(tokenizer: Tokenizer, template: str, placeholder: str | None) -> ControlTokens:
    """An image's `placeholder` stays text in every message, or it would bind an image."""
    tokens = {token for token in tokenizer.markers_for(template) if len(token.strip()) > 1}
    always = {placeholder} if placeholder else set()
    return ControlTokens(tokens | always, _turn_tokens(tokenizer, template, tokens) | always, template)


def _turn_tokens(tokenizer: Tokenizer, template: str, tokens: set[str]) -> set[str]:
    """Those that begin and end turns and texts. In a reply they can only have been spelled out."""
    messages = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    sample = "".join(tokens)  # if the template takes neither chat
    for chat in (messages[1:], messages):
        with contextlib.suppress(InvalidInputError):
            sample = tokenizer.render_chat(chat, template, add_generation_prompt=True)
    ends = (tokenizer.public.bos_token, tokenizer.public.eos_token, tokenizer.public.pad_token)
    reasoning = {GEMMA.open, GEMMA.close, *(token for token in tokens if "think" in token.lower())}
    return {token for token in tokens - reasoning if token in sample or token in ends}
