"""The forms that a prompt takes, and their way to checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, NotRequired, TypeAlias, TypedDict

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.tokenizer import Tokenizer

_CUT_MARGIN = 64  # tokens that may differ where a text was cut
_SHORT_TEXT = 200_000  # characters that take a fraction of a second


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]
    cache_salt: NotRequired[str | None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt


@dataclass(slots=True)
class Prompt:
    """A prompt in any state: it has text, token ids or both."""

    text: str | None = None
    token_ids: Sequence[int] | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None

    @classmethod
    def of(cls, given: "PromptType | Prompt", *, add_special_tokens: bool = True) -> "Prompt":
        """Cheap whatever the size: it copies a list of ids, which the caller may reuse, and checks only the form."""
        if isinstance(given, Prompt):
            return given
        fields: Any = given
        if isinstance(given, str | list | tuple):
            fields = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        if not isinstance(fields, Mapping):
            checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
        if fields.get("prompt_embeds") is not None or _holds_media(fields.get("multi_modal_data")):
            raise InvalidInputError("This model takes text only, not multi_modal_data or prompt_embeds.", "prompt")
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if not isinstance(text, str) and (text is not None or ids is None):
            checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
        token_ids = None if ids is None else checks.listed("prompt_token_ids", ids)
        return cls(text, token_ids, add_special_tokens, fields.get("cache_salt"))

    @property
    def size(self) -> int:
        """About its number of tokens, or more."""
        return len(self.text or "") if self.token_ids is None else len(self.token_ids)


def _holds_media(media: object) -> bool:
    if isinstance(media, Mapping | list):
        return any(map(_holds_media, media.values() if isinstance(media, Mapping) else media))
    return media is not None


def tokenize(prompt: Prompt, tokenizer: Tokenizer, max_model_len: int, *, keep_last: int | None) -> Sequence[int]:
    """Nothing is cut unless `keep_last` asks for it; -1 keeps as much as the context holds."""
    kept = max_model_len if keep_last == -1 else keep_last
    ids, whole = prompt.token_ids, True
    if ids is None:
        ids, whole = _encode_end(prompt, tokenizer, min(kept or max_model_len, max_model_len))
    if kept is not None:
        ids = ids[-kept:]
    if not ids:
        raise InvalidInputError("The prompt is empty.", "prompt")
    if len(ids) > max_model_len:
        refuse_length(str(len(ids)) if whole else f"at least {len(ids)}", max_model_len)
    return ids


def _encode_end(prompt: Prompt, tokenizer: Tokenizer, needed: int) -> tuple[list[int], bool]:
    """More than the last `needed` tokens, or all, and which of the two. Megabytes would take seconds and gigabytes."""
    text, size = checks.text("prompt", prompt.text), max(_SHORT_TEXT, 6 * needed)
    while True:
        ids = tokenizer.encode(text[-size:], add_special_tokens=prompt.add_special_tokens)
        if size >= len(text) or len(ids) > needed + _CUT_MARGIN:
            return ids, size >= len(text)
        size *= 2


def refuse_length(length: str, max_model_len: int) -> NoReturn:
    raise InvalidInputError(
        f"This model's maximum context length is {max_model_len} tokens. The prompt has {length} tokens, which "
        "leaves no room for an answer. Shorten it or raise max_model_len.",
        "prompt",
    )
