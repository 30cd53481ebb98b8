"""The forms that a prompt takes, and their way to checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, NotRequired, TypeAlias, TypedDict

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.tokenizer import Tokenizer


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
    def of(cls, given: "PromptType | Prompt") -> "Prompt":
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
        return cls(text, token_ids, cache_salt=fields.get("cache_salt"))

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
    ids = prompt.token_ids
    if ids is None:
        text = checks.text("prompt", prompt.text)
        if len(text) > max_model_len and keep_last is None:
            # A text that cannot fit is refused without the seconds that tokenizing megabytes takes.
            least = len(text) // tokenizer.longest_token_length
            if least > max_model_len:
                refuse_length(f"at least {least}", max_model_len)
        ids = tokenizer.encode(text, add_special_tokens=prompt.add_special_tokens)
    if keep_last is not None:
        ids = ids[-(max_model_len if keep_last == -1 else keep_last) :]
    if not ids:
        raise InvalidInputError("The prompt is empty.", "prompt")
    if len(ids) > max_model_len:
        refuse_length(str(len(ids)), max_model_len)
    return ids


def refuse_length(length: str, max_model_len: int) -> NoReturn:
    raise InvalidInputError(
        f"This model's maximum context length is {max_model_len} tokens. The prompt has {length} tokens, which "
        "leaves no room for an answer. Shorten it or raise max_model_len.",
        "prompt",
    )
