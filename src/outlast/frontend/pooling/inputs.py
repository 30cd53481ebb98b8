"""Turns a text, or a query and a document, into one sequence's tokens."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.request import Prompt
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.frontend.tokenization.truncation import enough_text, short_head

Render: TypeAlias = Callable[[Sequence[str]], str]  # puts one text or two into a template

_BATCH_TEXTS = 64  # tokenized in one call


class Tokens(NamedTuple):
    """A text's tokens, without special ones. Of a long text they are only enough to exceed the limit."""

    ids: list[int]
    is_whole: bool = True


@dataclass(frozen=True)
class Fitting:
    """Fits texts into the model, between the special tokens of a frame. `field` is the parameter at fault."""

    tokenizer: Tokenizer
    vocab_size: int
    max_length: int
    keep: int | None  # as truncate_prompt_tokens
    cuts_left: bool
    field: str
    first_index: int = 0  # of these prompts among the caller's

    @property
    def _limit(self) -> int:
        return self.keep if self.keep and 0 < self.keep < self.max_length else self.max_length

    def tokenize(self, prompts: Sequence[Prompt], lead: str = "", field: str = "") -> Iterator[Tokens]:
        """Yields each prompt's own ids, or those of `lead` and its text. It is lazy, so a refusal comes early."""
        for start in range(0, len(prompts), _BATCH_TEXTS):
            batch = dict(enumerate(prompts[start : start + _BATCH_TEXTS], start))
            texts = {at: lead + self.text_of(each, at, field) for at, each in batch.items() if each.token_ids is None}
            parts = {at: self._enough(text) for at, text in texts.items()}
            encoded = dict(zip(parts, self.tokenizer.encode_each(list(parts.values())), strict=True))
            for at, prompt in batch.items():
                if at in encoded:
                    yield Tokens(encoded[at], len(parts[at]) == len(texts[at]))
                else:
                    yield Tokens(self._ids_of(prompt, at, field))

    def text_of(self, prompt: Prompt, index: int, field: str = "") -> str:
        if prompt.token_ids is not None:
            return self.tokenizer.decode(self._ids_of(prompt, index, field))
        try:
            return checks.text(self._name(index, field), prompt.text)
        except InvalidInputError as error:
            raise InvalidInputError(str(error), field or self.field) from None

    def shortened(self, prompts: Sequence[Prompt], most: int, field: str) -> list[Prompt]:
        """Returns copies that have only their first `most` tokens."""

        def cut(index: int, prompt: Prompt) -> Prompt:
            if prompt.token_ids is not None:
                return replace(prompt, token_ids=self._ids_of(prompt, index, field)[:most])
            text = self.text_of(prompt, index, field)
            if not (head := short_head(text, self.tokenizer, most)):
                head = text[: enough_text(text, self.tokenizer, min(most, self.max_length), from_start=True)[1]]
            return replace(prompt, text=self.tokenizer.head(head, most))

        return [cut(*each) for each in enumerate(prompts)]

    def single(self, prompt: Prompt, tokens: Tokens, index: int) -> list[int]:
        prefix, suffix = self.tokenizer.prefix_ids, self.tokenizer.suffix_ids
        if prompt.token_ids is not None or not prompt.add_special_tokens:  # truncation keeps those that it has
            ids = tokens.ids
            prefix = prefix if ids[: len(prefix)] == prefix else []
            ids = ids[len(prefix) :]
            suffix = suffix if ids[len(ids) - len(suffix) :] == suffix else []
            tokens = tokens._replace(ids=ids[: len(ids) - len(suffix)])
        return self._framed((prefix, suffix), [tokens], index)[0]

    def pair(self, query: Tokens, document: Tokens, index: int) -> tuple[list[int], int | None]:
        """Returns the ids, and where the second token type begins."""
        frame, second_type_at = self.tokenizer.pair_frame
        ids, (query_length, _) = self._framed(frame, [query, document], index)
        return ids, None if second_type_at is None else query_length + second_type_at

    def templated(self, render: Render, texts: Sequence[str], index: int, *, escapes: bool = True) -> list[int]:
        """Truncation spares the template's own text. With `escapes`, a control token in `texts` stays text."""
        tokenizer, parts = self.tokenizer, list(map(self._enough, texts))
        cuts = [tokenizer.control_cuts(part) if escapes else [] for part in parts]
        stand_ins = [secrets.token_hex(16) for _ in texts]
        pieces = re.split(f"({'|'.join(stand_ins)})", render(stand_ins))
        if sorted(pieces[1::2]) != sorted(stand_ins):
            message = "The template must show each text once. A pair's messages have the roles query and document."
            raise InvalidInputError(message, "chat_template")
        if parts == list(texts) and not any(cuts):
            ids = tokenizer.encode(render(parts), add_special_tokens=False)
            if len(ids) <= self._limit:
                return self._framed((ids,), [], index)[0]
        frame = [
            tokenizer.encode(pieces[0], add_special_tokens=False),
            *map(tokenizer.encode_continuation, pieces[2::2]),
        ]
        order = map(stand_ins.index, pieces[1::2])
        tokens = [Tokens(tokenizer.encode_continuation(parts[at], cuts[at]), parts[at] == texts[at]) for at in order]
        return self._framed(frame, tokens, index)[0]

    def _name(self, index: int, field: str = "") -> str:
        return f"{field or self.field}[{self.first_index + index}]"

    def _ids_of(self, prompt: Prompt, index: int, field: str) -> list[int]:
        try:
            return checks.token_ids(self._name(index, field), prompt.token_ids, self.vocab_size)
        except InvalidInputError as error:
            raise InvalidInputError(str(error), field or self.field) from None

    def _enough(self, text: str) -> str:
        """Tokenizing all of a document can take many times as long as running the model on its start."""
        if not self.cuts_left and (head := short_head(text, self.tokenizer, self._limit)):
            return head
        start, end, _ = enough_text(text, self.tokenizer, self._limit, from_start=not self.cuts_left)
        return text[start:end]

    def _framed(self, frame: Sequence[list[int]], texts: Sequence[Tokens], index: int) -> tuple[list[int], list[int]]:
        """Returns the frame's pieces with the texts between them, and how many tokens each text has kept."""
        name, lengths, fixed = self._name(index), [len(text.ids) for text in texts], sum(map(len, frame))
        if (length := fixed + sum(lengths)) > self._limit:
            if self.keep is None or self.keep > self.max_length:
                at_least = "" if all(text.is_whole for text in texts) else "at least "
                raise InvalidInputError(
                    f"This model's maximum context length is {self.max_length} tokens, and {name} has "
                    f"{at_least}{length}{' with its query' * (len(texts) > 1)}. Shorten it, or set "
                    "truncate_prompt_tokens to -1 to cut it.",
                    self.field,
                )
            if fixed > self._limit:
                checks.refuse(
                    "truncate_prompt_tokens", f"at least the {fixed} tokens that surround a text", self._limit
                )
            lengths = _longest_first(lengths, self._limit - fixed)
        ids = list(frame[0])
        for text, kept, after in zip(texts, lengths, frame[1:], strict=True):
            ids += text.ids[len(text.ids) - kept :] if self.cuts_left else text.ids[:kept]
            ids += after
        if not ids:
            raise InvalidInputError(f"{name} is empty.", self.field)
        if max(ids) >= self.vocab_size:
            raise InvalidInputError(f"{name} has the token {max(ids)}, for which the model has no row.", self.field)
        return ids, lengths


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Cuts the longer text down to the shorter one's length, and then both alike, as transformers does."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def chat_renderer(tokenizer: Tokenizer, template: str, system: str, options: Mapping[str, Any]) -> Render:
    """One text is a user's message. A pair's roles are query and document."""

    def render(texts: Sequence[str]) -> str:
        roles = zip(("user",) if len(texts) == 1 else ("query", "document"), texts, strict=True)
        messages = [{"role": "system", "content": system}] if system else []
        messages += ({"role": role, "content": text} for role, text in roles)
        return tokenizer.render_chat(messages, template, **options)

    return render


def plain_renderer(template: str) -> Render:
    """llama.cpp's templates for reranking have {query} and {document}."""
    return lambda texts: re.sub(r"\{(query|document)\}", lambda match: texts[match[1] == "document"], template)
