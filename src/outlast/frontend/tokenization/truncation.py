"""Fits a prompt into the context: truncates it if the request asks for that, and otherwise refuses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from outlast.common.errors import InvalidInputError
from outlast.frontend.tokenization.tokenizer import Tokenizer

_CUT_MARGIN = 64  # tokens that may differ where a text was cut
_SHORT_TEXT = 200_000  # characters that take a fraction of a second
_TOKEN_SIZE = 8  # characters, which few texts exceed on average
_CHUNK = 1 << 15  # characters. The tokenizer needs about 200 bytes for each.


@dataclass(frozen=True)
class Truncation:
    max_model_len: int
    keep: int | None = None  # tokens; -1 is as many as the context holds
    side: str | None = None  # the end that is cut; None means left
    has_images: bool = False

    @property
    def _limit(self) -> int:
        return self.keep if self.keep and 0 < self.keep < self.max_model_len else self.max_model_len

    def encode(
        self, tokenizer: Tokenizer, text: str, add_special_tokens: bool, cuts: Sequence[int] = ()
    ) -> Sequence[int]:
        start, end, at_least = enough_text(text, tokenizer, self._limit, from_start=self.side == "right")
        if at_least > self._limit:
            self._check_may_cut(f"at least {at_least}")
        cuts = [cut - start for cut in cuts if start < cut < end]
        ids = tokenizer.encode(text[start:end], add_special_tokens=add_special_tokens, cuts=cuts)
        return self.cut(ids, *(_frame(tokenizer, text, add_special_tokens) if len(ids) > self._limit else ()))

    def cut(self, ids: Sequence[int], prefix: Sequence[int] = (), suffix: Sequence[int] = ()) -> Sequence[int]:
        """Truncates or refuses overlong `ids`, keeping the special tokens `prefix` and `suffix` at the two ends."""
        if not ids:
            raise InvalidInputError("The prompt is empty.", "prompt")
        if len(ids) <= (limit := self._limit):
            return ids
        self._check_may_cut(str(len(ids)))
        if self.has_images:
            refuse_truncating_images()
        if len(prefix) + len(suffix) > limit:
            prefix = suffix = ()
        if self.side == "right":
            return [*ids[: limit - len(suffix)], *suffix]
        return [*prefix, *ids[len(ids) - limit + len(prefix) :]]

    def _check_may_cut(self, length: str) -> None:
        if self.keep is None or self.keep > self.max_model_len:
            refuse_length(length, self.max_model_len)


def enough_text(text: str, tokenizer: Tokenizer, limit: int, *, from_start: bool) -> tuple[int, int, int]:
    """Returns the bounds of a head or tail with over `limit` tokens, or else of the whole, and a minimum token count.

    Tokens are counted in chunks, since megabytes at once would take seconds and gigabytes.
    """
    at_least = 0
    for size in range(_CHUNK, len(text) if len(text) > _SHORT_TEXT else 0, _CHUNK):
        start = size - _CHUNK if from_start else len(text) - size
        at_least += len(tokenizer.encode(text[start : start + _CHUNK], add_special_tokens=False)) - _CUT_MARGIN
        if at_least > limit:
            return (0, size, at_least) if from_start else (start, len(text), at_least)
    return 0, len(text), at_least


def short_head(text: str, tokenizer: Tokenizer, limit: int) -> str | None:
    """Returns a small part of a long text that begins with the same `limit` tokens and has more, if it finds one."""
    wanted = limit + 2 * _CUT_MARGIN  # WordPiece reads a word of over 100 letters as one token, but not its start
    size = _TOKEN_SIZE * wanted
    is_worth_it = 2 * size < len(text) and size < _SHORT_TEXT
    return (
        text[:size] if is_worth_it and len(tokenizer.encode(text[:size], add_special_tokens=False)) > wanted else None
    )


def _frame(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> tuple[list[int], list[int]]:
    """Returns the special tokens around a text, which truncation keeps: many models write nonsense without a BOS."""
    prefix, suffix = (tokenizer.prefix_ids, tokenizer.suffix_ids) if add_special_tokens else ([], [])
    bos = tokenizer.public.bos_token
    # A chat template writes its own, unless that token begins every turn, as in SmolLM2.
    if not prefix and bos and text.startswith(bos) and (tokenizer.prefix_ids or text.count(bos) == 1):
        prefix = [tokenizer.public.bos_token_id]
    return prefix, suffix


def refuse_truncating_images() -> NoReturn:
    raise InvalidInputError("truncate_prompt_tokens cannot cut a prompt that has images.", "truncate_prompt_tokens")


def refuse_length(length: str, max_model_len: int, other_way: str = "") -> NoReturn:
    """Raises the context error. Clients match "maximum context length" in it, and LangChain "prompt is too long"."""
    raise InvalidInputError(
        f"This model's maximum context length is {max_model_len} tokens. The prompt has {length} tokens, which "
        f"leaves no room for an answer. As the prompt is too long, shorten it or raise max_model_len{other_way}.",
        "prompt",
    )
