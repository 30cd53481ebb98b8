"""The forms that a prompt takes, and their way to checked token ids."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, NotRequired, TypeAlias, TypedDict

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.inputs.thinking import Thinking
from outlast.inputs.tokenizer import Tokenizer

_CUT_MARGIN = 64  # tokens that may differ where a text was cut
_SHORT_TEXT = 200_000  # characters that take a fraction of a second


class _PromptExtras(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt


@dataclass(slots=True)
class Prompt:
    """A prompt in any state: it has text, token ids or both."""

    text: str | None = None
    token_ids: Sequence[int] | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None
    images: Sequence[Any] = ()  # as the caller gave them
    image_options: Mapping[str, Any] | None = None
    cuts: Sequence[int] = ()  # places in the text that no token may span
    lora_request: Any = None
    thinking: Thinking | None = None  # set by a caller that separates the reasoning from the answer

    @classmethod
    def of(cls, given: "PromptType | Prompt", *, add_special_tokens: bool = True, lora_request: Any = None) -> "Prompt":
        """Cheap whatever the size: it copies a list of ids, which the caller may reuse, and checks only the form."""
        if isinstance(given, Prompt):
            return replace(given, lora_request=lora_request)
        fields: Any = given
        if isinstance(given, str | list | tuple):
            fields = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
        if not isinstance(fields, Mapping):
            checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
        if fields.get("prompt_embeds") is not None:
            checks.unsupported("prompt_embeds", "prompt embeddings")
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if not isinstance(text, str) and (text is not None or ids is None):
            checks.refuse("prompt", "a string, or a dict with 'prompt' or 'prompt_token_ids'", given)
        token_ids = None if ids is None else checks.listed("prompt_token_ids", ids)
        images, options = _images_in(fields.get("multi_modal_data")), fields.get("mm_processor_kwargs")
        options = checks.mapping("mm_processor_kwargs", options) if options else None
        return cls(text, token_ids, add_special_tokens, fields.get("cache_salt"), images, options, (), lora_request)

    @property
    def size(self) -> int:
        """About its number of tokens, or more."""
        return len(self.text or "") if self.token_ids is None else len(self.token_ids)


def _images_in(data: object) -> Sequence[Any]:
    if data is None:
        return ()
    media = checks.mapping("multi_modal_data", data)
    images = media.pop("image", None)
    for kind, given in media.items():
        if given is not None and not (isinstance(given, list | tuple) and not given):
            checks.unsupported(f"multi_modal_data[{kind!r}]", "video, audio or other input than 'image'")
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return list(images)
    return () if images is None else [images]


def tokenize(prompt: Prompt, tokenizer: Tokenizer, max_model_len: int, *, keep_last: int | None) -> Sequence[int]:
    """Nothing is cut unless `keep_last` asks for it; -1 keeps as much as the context holds."""
    kept = max_model_len if keep_last == -1 else keep_last
    ids, whole = prompt.token_ids, True
    if ids is None:
        ids, whole = _encode_end(prompt, tokenizer, min(kept or max_model_len, max_model_len))
    if kept is not None and len(ids) > kept and prompt.images:
        refuse_truncating_images()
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
        start = max(len(text) - size, 0)
        ids = encode(prompt, tokenizer, start)
        if size >= len(text) or len(ids) > needed + _CUT_MARGIN:
            return ids, size >= len(text)
        size *= 2


def encode(prompt: Prompt, tokenizer: Tokenizer, start: int = 0) -> list[int]:
    """Its text from `start` on."""
    bounds = itertools.pairwise([start, *(cut for cut in prompt.cuts if cut > start), None])
    first, *others = ((prompt.text or "")[begin:end] for begin, end in bounds)
    ids = tokenizer.encode(first, add_special_tokens=prompt.add_special_tokens)
    for text in others:
        ids += tokenizer.encode_continuation(text)
    return ids


def refuse_truncating_images() -> NoReturn:
    raise InvalidInputError("truncate_prompt_tokens cannot cut a prompt that has images.", "truncate_prompt_tokens")


def refuse_length(length: str, max_model_len: int, other_way: str = "") -> NoReturn:
    """Clients know this error by its words: some by "maximum context length", LangChain by "prompt is too long"."""
    raise InvalidInputError(
        f"This model's maximum context length is {max_model_len} tokens. The prompt has {length} tokens, which "
        f"leaves no room for an answer. As the prompt is too long, shorten it or raise max_model_len{other_way}.",
        "prompt",
    )
